"""`phalanx k8s render`: from a few flags to a JobSet's manifests. It calls no cluster."""
