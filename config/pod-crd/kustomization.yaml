# ClusterServiceRoute and ServiceRouteNode alone. The other CRDs in crds/ would replace Galactic's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../crds
patches:
  - target: {kind: CustomResourceDefinition, name: '.*\.galactic\.datumapis\.com'}
    patch: '{$patch: delete, kind: Any, metadata: {name: any}}'
