# RBAC lets the controller patch every pod. This leaves it those that wait for it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: phalanx-gang-controller
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: by-the-controller  # in any namespace, and under any prefix, that a kustomization gives it
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && request.userInfo.username.endsWith('phalanx-gang-controller')
  validations:
    - expression: >-
        has(oldObject.metadata.labels) && 'phalanx.dev/claim' in oldObject.metadata.labels
        && has(oldObject.spec.schedulingGates)
        && oldObject.spec.schedulingGates.exists(gate, gate.name == 'phalanx.dev/gang')
      message: the gang controller may change only a pod that names a claim and waits behind its gate
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: phalanx-gang-controller
spec:
  policyName: phalanx-gang-controller
  validationActions: [Deny]
