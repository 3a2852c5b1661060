"""Probes of this node's GPUs, memory and network, and the user's own. A false alarm is worse than a miss."""
