# Sandboxes with no network at all, except that those labelled job=import reach the cache.
apiVersion: v1
kind: Namespace
metadata:
  name: sandboxes
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default-deny
  namespace: sandboxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata:
  name: cache
spec:
  from:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: sandboxes}
    podSelector:
      matchLabels: {job: import}
  addresses: [198.18.0.10]
  ports:
    - {protocol: TCP, port: 7000, servicePort: redis}
  to:
    service: {namespace: data, name: cache}
    locality: Any
---
# A new namespace gets its default account only after a moment, and refuses pods until then.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandbox
  namespace: sandboxes
automountServiceAccountToken: false
---
apiVersion: v1
kind: Pod
metadata:
  name: import
  namespace: sandboxes
  labels: {job: import}
spec:
  serviceAccountName: sandbox
  terminationGracePeriodSeconds: 1
  containers:
    - name: shell
      image: redis:7
      command: [sleep, infinity]
