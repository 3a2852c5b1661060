"""`phalanx drill`: runs a script on local nodes, clean and then under faults. Start at `command`."""
