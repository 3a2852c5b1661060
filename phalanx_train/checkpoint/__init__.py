"""Checkpoints in RAM: the shard format, the node's vault, transfer between vaults, and sealing."""
