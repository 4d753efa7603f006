# One address that leads each tenant to the Service `store` of its own namespace.
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata:
  name: store
spec:
  from:
    namespaceSelector:
      matchLabels: {tenant: "true"}
  addresses: [198.18.0.20]
  to:
    service: {sameNamespace: true, name: store}
