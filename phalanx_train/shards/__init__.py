"""The shard: one rank's part of a checkpoint. Its format, and the memory that holds it."""
