# Two pods train, and the third is a spare. It needs k8s/kubeflow and k8s/secret.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: gpt
  namespace: default
spec:
  runtimeRef:
    name: phalanx
  trainer:
    image: registry.example/phalanx # put in yours
    numNodes: 3
    args: [examples/train_gpt.py, --steps, "1000"]
    resourcesPerNode:
      requests: {cpu: "1", memory: 4Gi}
