"""Restoring a checkpoint, and undoing the code that a resumed script runs again. Begin with `load`."""
