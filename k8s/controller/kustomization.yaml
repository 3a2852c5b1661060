apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: phalanx-system
resources:
  - rbac.yaml
  - confinement.yaml
  - deployment.yaml
