apiVersion: v1
kind: ServiceAccount
metadata:
  name: phalanx-gang-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: phalanx-gang-controller
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Every pod, to count what it holds of its node. A patch pins a pod and lifts its gate.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # An eviction is for a pinned pod that cannot be bound.
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
  - apiGroups: [phalanx.dev]
    resources: [gangclaims, topologypolicies]
    verbs: [list, watch]
  - apiGroups: [phalanx.dev]
    resources: [gangclaims/status]
    verbs: [patch]
  # To learn which groups are scaled away, and which can never gather.
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [list, watch]
  # To learn which resources DRA serves, and each Node's rails.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: phalanx-gang-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: phalanx-gang-controller
subjects:
  - kind: ServiceAccount
    name: phalanx-gang-controller
