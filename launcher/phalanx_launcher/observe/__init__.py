"""What an agent shows of its job: the event log, metrics, and the tally of effective time."""
