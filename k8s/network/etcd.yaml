# Whoever can read the store can join, stop and read any job, and this etcd asks for no password.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: phalanx-etcd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: phalanx-etcd
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: phalanx-etcd
      ports:
        - port: 2380
    - from:
        - podSelector: {}
        # Anyone can label a pod, so its namespace must be labelled too.
        - namespaceSelector:
            matchLabels:
              phalanx.dev/etcd-client: "true"
          podSelector:
            matchLabels:
              phalanx.dev/etcd-client: "true"
      ports:
        - port: 2379
