apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: serviceroute-system
resources:
  - rbac.yaml
  - server.yaml
