"""Probes of this node's GPUs, memory and network, and the user's own. A false alarm is worse than a miss."""

from phalanx_launcher.agent.health.monitor import HealthMonitor

__all__ = ["HealthMonitor"]
