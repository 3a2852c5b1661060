"""`phalanx sim`."""

from phalanx_launcher.sim.flags import register

__all__ = ["register"]
