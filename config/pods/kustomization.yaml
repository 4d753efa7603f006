# The agent for ordinary pods. Apply it in place of `config`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../namespace
  - ../agent
  - rbac.yaml
patches:
  - path: daemonset.yaml
  # These two are for attachments. Keep them to run both workloads.
  - patch: |
      $patch: delete
      apiVersion: rbac.authorization.k8s.io/v1
      kind: ClusterRole
      metadata: {name: serviceroute}
  - patch: |
      $patch: delete
      apiVersion: rbac.authorization.k8s.io/v1
      kind: ClusterRoleBinding
      metadata: {name: serviceroute}
