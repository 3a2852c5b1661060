"""What an agent shows of its job: the event log, metrics, and the tally of effective time."""

from phalanx_launcher.observe.observer import Observer

__all__ = ["Observer"]
