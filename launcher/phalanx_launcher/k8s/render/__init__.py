"""`phalanx k8s render`: from a few flags to a JobSet's manifests. It speaks to no cluster."""

from phalanx_launcher.k8s.render.command import register

__all__ = ["register"]
