"""What a checkpoint holds: the script's objects, and the parts that no state dict has. Begin with `tracked`."""
