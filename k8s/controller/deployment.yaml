apiVersion: apps/v1
kind: Deployment
metadata:
  name: phalanx-gang-controller
spec:
  replicas: 1  # more are safe, and need no leader
  selector:
    matchLabels:
      app.kubernetes.io/name: phalanx-gang-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: phalanx-gang-controller
    spec:
      serviceAccountName: phalanx-gang-controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: registry.example/phalanx
          command: [phalanx, k8s, controller]
          env:
            - name: PET_RDZV_ENDPOINT
              value: etcd://phalanx-etcd-0.phalanx-etcd.phalanx-system.svc:2379,phalanx-etcd-1.phalanx-etcd.phalanx-system.svc:2379,phalanx-etcd-2.phalanx-etcd.phalanx-system.svc:2379
          resources:
            requests: {cpu: 100m, memory: 300Mi}
            limits: {memory: 1Gi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
