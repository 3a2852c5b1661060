"""`phalanx drill`: would this script survive? It is run on local nodes, clean and then under faults."""

from phalanx_launcher.cli.drill.command import register

__all__ = ["register"]
