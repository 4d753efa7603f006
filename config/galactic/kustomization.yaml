# The agent on nodes that also run Galactic. Apply it in place of `config`, and leave the three
# galactic.datumapis.com CRDs to Galactic.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../namespace
  - agent.yaml
