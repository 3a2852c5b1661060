# phalanx k8s render --name gpt --image registry.example/phalanx --nodes 2 --spares 1 --cpu 1 --memory 4Gi -- examples/train_gpt.py --steps 1000
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpt-phalanx
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpt-phalanx
  namespace: default
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpt-phalanx
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpt-phalanx
subjects:
- kind: ServiceAccount
  name: gpt-phalanx
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "default:gpt-phalanx"
rules:
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - get
  - watch
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceslices
  verbs:
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "default:gpt-phalanx"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "default:gpt-phalanx"
subjects:
- kind: ServiceAccount
  name: gpt-phalanx
  namespace: default
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpt-phalanx-secret
  namespace: default
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: gpt-phalanx-secret
  namespace: default
  annotations:
    kubernetes.io/service-account.name: gpt-phalanx-secret
type: kubernetes.io/service-account-token
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpt-phalanx
  namespace: default
spec:
  podSelector:
    matchLabels:
      jobset.sigs.k8s.io/jobset-name: gpt
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          jobset.sigs.k8s.io/jobset-name: gpt
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpt-phalanx
  namespace: default
spec:
  selector:
    matchLabels:
      jobset.sigs.k8s.io/jobset-name: gpt
  minAvailable: 2
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: gpt
  namespace: default
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  replicatedJobs:
  - name: node
    replicas: 1
    template:
      spec:
        completionMode: Indexed
        completions: 3
        parallelism: 3
        backoffLimitPerIndex: 10000
        maxFailedIndexes: 0
        podReplacementPolicy: Failed
        podFailurePolicy:
          rules:
          - action: Ignore
            onPodConditions:
            - type: DisruptionTarget
              status: 'True'
          - action: FailJob
            onExitCodes:
              containerName: node
              operator: In
              values:
              - 1
              - 2
        template:
          metadata:
            labels:
              phalanx.dev/etcd-client: 'true'
          spec:
            restartPolicy: Never
            serviceAccountName: gpt-phalanx
            automountServiceAccountToken: true
            terminationGracePeriodSeconds: 120
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              runAsGroup: 1000
              fsGroup: 1000
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile:
                type: RuntimeDefault
            affinity:
              podAntiAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                - labelSelector:
                    matchLabels:
                      jobset.sigs.k8s.io/jobset-name: gpt
                  topologyKey: kubernetes.io/hostname
            containers:
            - name: node
              image: registry.example/phalanx
              command:
              - phalanx-run
              args:
              - examples/train_gpt.py
              - "--steps"
              - "1000"
              env:
              - name: PHALANX_POD_NAME
                valueFrom:
                  fieldRef:
                    fieldPath: metadata.name
              - name: PHALANX_POD_UID
                valueFrom:
                  fieldRef:
                    fieldPath: metadata.uid
              - name: PHALANX_POD_NAMESPACE
                valueFrom:
                  fieldRef:
                    fieldPath: metadata.namespace
              - name: PHALANX_NODE_NAME
                valueFrom:
                  fieldRef:
                    fieldPath: spec.nodeName
              - name: PHALANX_JOBSET_UID
                valueFrom:
                  fieldRef:
                    fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-uid']"
              - name: PHALANX_JOBSET_ATTEMPT
                valueFrom:
                  fieldRef:
                    fieldPath: "metadata.labels['jobset.sigs.k8s.io/restart-attempt']"
              - name: PHALANX_POD_IP
                valueFrom:
                  fieldRef:
                    fieldPath: status.podIP
              - name: PHALANX_SECRET
                valueFrom:
                  secretKeyRef:
                    name: gpt-phalanx-secret
                    key: token
              - name: PET_NNODES
                value: "2"
              - name: PET_RDZV_ENDPOINT
                value: "etcd://phalanx-etcd-0.phalanx-etcd.phalanx-system.svc:2379,phalanx-etcd-1.phalanx-etcd.phalanx-system.svc:2379,phalanx-etcd-2.phalanx-etcd.phalanx-system.svc:2379"
              - name: PHALANX_PROBE_PORT
                value: "29490"
              - name: PET_NPROC_PER_NODE
                value: "1"
              - name: PET_SHUTDOWN_TIMEOUT
                value: "30"
              - name: PET_RDZV_CONF
                value: "join_timeout=1800"
              ports:
              - name: probes
                containerPort: 29490
              resources:
                requests:
                  cpu: "1"
                  memory: "4Gi"
                limits:
                  memory: "4Gi"
              startupProbe:
                httpGet:
                  path: /livez
                  port: probes
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 120
              livenessProbe:
                httpGet:
                  path: /livez
                  port: probes
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 6
              readinessProbe:
                httpGet:
                  path: /readyz
                  port: probes
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 3
              terminationMessagePolicy: FallbackToLogsOnError
              securityContext:
                allowPrivilegeEscalation: false
                capabilities:
                  drop:
                  - ALL
              volumeMounts:
              - name: shm
                mountPath: /dev/shm
            volumes:
            - name: shm
              emptyDir:
                medium: Memory
