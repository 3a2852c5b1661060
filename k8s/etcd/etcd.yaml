apiVersion: v1
kind: Service
metadata:
  name: phalanx-etcd
spec:
  clusterIP: None
  # No member is ready until it has found the others.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: phalanx-etcd
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: phalanx-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: phalanx-etcd
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: phalanx-etcd
spec:
  serviceName: phalanx-etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: phalanx-etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: phalanx-etcd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: phalanx-etcd
      containers:
        - name: etcd
          # A placeholder: name an image of etcd 3.4 or later under `images` in your kustomization.
          image: registry.example/etcd
          command: [etcd]
          args:
            - --name=$(POD)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --advertise-client-urls=http://$(POD).$(DOMAIN):2379
            - --initial-advertise-peer-urls=http://$(POD).$(DOMAIN):2380
            - --initial-cluster=phalanx-etcd-0=http://phalanx-etcd-0.$(DOMAIN):2380,phalanx-etcd-1=http://phalanx-etcd-1.$(DOMAIN):2380,phalanx-etcd-2=http://phalanx-etcd-2.$(DOMAIN):2380
            - --initial-cluster-token=phalanx
            # Every seal is a write, and history would fill the quota.
            - --auto-compaction-mode=revision
            - --auto-compaction-retention=10000
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: DOMAIN
              value: phalanx-etcd.$(NAMESPACE).svc
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
          # There is no liveness probe: /health fails without a quorum, and a restart would not bring one.
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
