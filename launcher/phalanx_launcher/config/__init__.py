"""The options of `phalanx-run`: from its flags and environment, and from Kubernetes in a pod."""
