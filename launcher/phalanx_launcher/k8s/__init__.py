"""Kubernetes: `phalanx-run` in a JobSet's pod, the manifests that put it there, and the gang controller.

Every agent imports this package, so only the modules that call the API server import lightkube.
"""
