# Two copies of a model, each on two Nodes of one rack. The image is your server's, and needs nothing of Phalanx.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serve
spec:
  replicas: 2
  startupPolicy: LeaderCreated  # with LeaderReady, the leader and its workers would wait for each other
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:  # the leader's too. A leaderTemplate needs the same label and gate
      metadata:
        labels:
          phalanx.dev/claim: serve
      spec:
        schedulingGates:
          - name: phalanx.dev/gang
        automountServiceAccountToken: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists}
        containers:
          - name: server  # finds its peers by LWS_LEADER_ADDRESS, LWS_GROUP_SIZE and LWS_WORKER_INDEX
            image: registry.example/server
            resources:
              requests: {cpu: "16", memory: 128Gi}
              limits: {memory: 128Gi, nvidia.com/gpu: "8"}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: shm, emptyDir: {medium: Memory}}
