"""`phalanx report`."""

from phalanx_launcher.cli.report.command import register

__all__ = ["register"]
