"""At which step, and where in the script, a snapshot is taken. Begin with `schedule`."""
