"""The agent's side of checkpoints: the node's vault, transfer between vaults, sealing, and the cold tier."""
