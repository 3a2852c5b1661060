"""`phalanx k8s render`: from a few flags to a JobSet's manifests. It speaks to no cluster."""
