apiVersion: v1
kind: Namespace
metadata:
  name: phalanx-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
