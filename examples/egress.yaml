# The pods of this namespace send nothing but what the two routes carry.
apiVersion: v1
kind: Namespace
metadata:
  name: sandboxes
  labels: {serviceroute.dev/confined: "true"}
---
# The cluster's resolver answers, whichever server a pod asks.
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata: {name: sandbox-dns}
spec:
  priority: 10
  from:
    namespaceSelector: {matchLabels: {serviceroute.dev/confined: "true"}}
  addresses: [0.0.0.0/0, "::/0"]
  ports:
    - {protocol: UDP, port: 53}
    - {protocol: TCP, port: 53}
  to:
    service: {namespace: kube-system, name: kube-dns}
---
# The gateway gets all other connections, each with a header that says who dialled what.
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata: {name: sandbox-egress}
spec:
  from:
    namespaceSelector: {matchLabels: {serviceroute.dev/confined: "true"}}
  addresses: [0.0.0.0/0, "::/0"]
  ports:
    - {port: 1, endPort: 65535, servicePort: captured}
  to:
    service: {namespace: egress, name: gateway}
    proxyProtocol: true
