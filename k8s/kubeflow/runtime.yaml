# A TrainJob that names this runs under phalanx-run, with one of its pods as a spare. See docs/schedulers.md.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: phalanx
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 2
    torch: {}
  template:
    spec:
      network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              completionMode: Indexed
              backoffLimitPerIndex: 10000
              maxFailedIndexes: 0
              podReplacementPolicy: Failed
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions:
                      - {type: DisruptionTarget, status: "True"}
                      - {type: TerminatedByKueue, status: "True"}
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [1, 2]}
              template:
                metadata:
                  labels:
                    phalanx.dev/etcd-client: "true"
                  annotations:
                    kueue.x-k8s.io/safe-to-forcefully-delete: "true"
                    # Kubeflow's Python SDK replaces the command by a bash script that ends in `torchrun`.
                    phalanx.dev/bash-env: "unset BASH_ENV; shopt -s expand_aliases; alias torchrun=phalanx-run"
                spec:
                  restartPolicy: Never
                  serviceAccountName: phalanx-pod
                  automountServiceAccountToken: true
                  terminationGracePeriodSeconds: 120
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 1000
                    runAsGroup: 1000
                    fsGroup: 1000
                    fsGroupChangePolicy: OnRootMismatch
                    seccompProfile: {type: RuntimeDefault}
                  tolerations:
                    - {key: nvidia.com/gpu, operator: Exists}
                  affinity:
                    podAntiAffinity:
                      preferredDuringSchedulingIgnoredDuringExecution:
                        - weight: 100
                          podAffinityTerm:
                            topologyKey: kubernetes.io/hostname
                            labelSelector:
                              matchLabels: {phalanx.dev/etcd-client: "true"}
                  containers:
                    - name: node
                      image: registry.example/phalanx
                      command: [phalanx-run]
                      env:
                        - {name: PHALANX_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                        - {name: PHALANX_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
                        - {name: PHALANX_POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
                        - {name: PHALANX_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                        - name: PHALANX_JOBSET_UID
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-uid']"}}
                        - name: PHALANX_JOBSET_ATTEMPT
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/restart-attempt']"}}
                        - {name: PHALANX_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                        - {name: PHALANX_SECRET, valueFrom: {secretKeyRef: {name: phalanx-secret, key: token}}}
                        - name: PET_RDZV_ENDPOINT
                          value: "etcd://phalanx-etcd-0.phalanx-etcd.phalanx-system.svc:2379,phalanx-etcd-1.phalanx-etcd.phalanx-system.svc:2379,phalanx-etcd-2.phalanx-etcd.phalanx-system.svc:2379"
                        - {name: PHALANX_PROBE_PORT, value: "29490"}
                        - {name: PET_SHUTDOWN_TIMEOUT, value: "30"}
                        - {name: PET_RDZV_CONF, value: join_timeout=1800}
                        - {name: PET_SPARES_IN_NNODES, value: "1"}
                        - {name: BASH_ENV, value: /etc/phalanx/bash/env}
                      ports:
                        - {name: probes, containerPort: 29490}
                      startupProbe:
                        {httpGet: {path: /livez, port: probes}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120}
                      livenessProbe:
                        {httpGet: {path: /livez, port: probes}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
                      readinessProbe:
                        {httpGet: {path: /readyz, port: probes}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
                      terminationMessagePolicy: FallbackToLogsOnError
                      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                        - {name: bash, mountPath: /etc/phalanx/bash, readOnly: true}
                  volumes:
                    - {name: shm, emptyDir: {medium: Memory}}
                    - name: bash
                      downwardAPI:
                        items:
                          - {path: env, fieldRef: {fieldPath: "metadata.annotations['phalanx.dev/bash-env']"}}
