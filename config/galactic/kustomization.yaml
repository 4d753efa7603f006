# The agent on nodes that also run Galactic. Apply it in place of `config`, and leave the three
# galactic.datumapis.com CRDs to Galactic.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../namespace
  - ../agent
patches:
  # Galactic listens on 5180, 5181, 8081, 9179, 9180 and 9182, so only the metrics must move.
  - target: {kind: DaemonSet, name: serviceroute}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/ports/0/containerPort
        value: 9190
      - op: add
        path: /spec/template/spec/containers/0/env/0
        value: {name: SERVICEROUTE_METRICS_ADDR, value: "[::]:9190"}
