"""The options of `phalanx-run`: from its flags and environment, and from Kubernetes in a pod.

To add a flag, start in flags.py.
"""
