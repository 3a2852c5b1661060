"""Health probes of this node's GPUs, memory and network, and the user's own. A false alarm is worse than a miss.

To add a probe, see monitor.py.
"""
