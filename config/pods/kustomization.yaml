# The agent for ordinary pods. Apply it in place of `config`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../namespace
  - admission.yaml
  - agent.yaml
  - rbac.yaml
