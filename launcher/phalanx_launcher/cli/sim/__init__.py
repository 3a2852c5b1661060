"""`phalanx sim`."""

from phalanx_launcher.cli.sim.flags import register

__all__ = ["register"]
