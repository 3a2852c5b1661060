"""`phalanx report`."""

from phalanx_launcher.report.command import register

__all__ = ["register"]
