# For hand-written JobSets and `phalanx k8s render --service-account phalanx-pod`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: phalanx-pod
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: phalanx-pod
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: phalanx-pod
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: phalanx-pod}
subjects:
  - {kind: ServiceAccount, name: phalanx-pod}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: phalanx-pod
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: phalanx-pod
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: phalanx-pod}
subjects:
  - {kind: ServiceAccount, name: phalanx-pod}
