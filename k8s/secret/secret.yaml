# PHALANX_SECRET for a namespace's TrainJobs. The cluster fills it, once, with the token of an account that has no role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: phalanx-secret
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: phalanx-secret
  annotations:
    kubernetes.io/service-account.name: phalanx-secret
type: kubernetes.io/service-account-token
