# A small cluster, as its API server would list it. Try:
#   serviceroute plan -f examples/pods.yaml
#   serviceroute explain pod/report -n shop -f examples/pods.yaml
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata: {name: dns}
spec:
  from:
    namespaceSelector: {matchLabels: {dns: private}}
  addresses: [169.254.53.53]
  ports:
    - {protocol: UDP, port: 53}
  to:
    service: {namespace: dns, name: resolver}
---
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata: {name: store}
spec:
  from:
    namespaceSelector: {matchLabels: {tenant: "true"}}
    podSelector: {matchLabels: {app: web}}
  addresses: [198.18.0.20]
  ports:
    - {port: 6379, servicePort: redis}
  to:
    service: {sameNamespace: true, name: store}
---
apiVersion: v1
kind: Node
metadata: {name: node-1}
status:
  addresses: [{type: InternalIP, address: 192.0.2.1}]
---
apiVersion: v1
kind: Node
metadata: {name: node-2}
status:
  addresses: [{type: InternalIP, address: 192.0.2.2}]
---
apiVersion: v1
kind: Namespace
metadata: {name: dns}
---
apiVersion: v1
kind: Pod
metadata: {namespace: dns, name: resolver-1, uid: dns-resolver-1}
spec: {nodeName: node-1}
status:
  podIPs: [{ip: 10.244.1.2}]
---
apiVersion: v1
kind: Service
metadata: {namespace: dns, name: resolver}
spec:
  ports: [{name: dns, protocol: UDP, port: 53}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  namespace: dns
  name: resolver-a
  labels: {kubernetes.io/service-name: resolver}
addressType: IPv4
ports: [{name: dns, protocol: UDP, port: 5353}]
endpoints:
  - addresses: [10.244.1.2]
    nodeName: node-1
    conditions: {ready: true}
    targetRef: {kind: Pod, namespace: dns, name: resolver-1, uid: dns-resolver-1}
---
apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels: {dns: private, tenant: "true"}
---
apiVersion: v1
kind: Pod
metadata:
  namespace: shop
  name: web
  labels: {app: web}
spec: {nodeName: node-1}
status:
  podIPs: [{ip: 10.244.1.7}]
---
apiVersion: v1
kind: Pod
metadata:
  namespace: shop
  name: report
  labels: {app: report}
spec: {nodeName: node-2}
status:
  podIPs: [{ip: 10.244.2.8}]
---
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: store-0, uid: shop-store-0}
spec: {nodeName: node-2}
status:
  podIPs: [{ip: 10.244.2.9}]
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: store}
spec:
  clusterIP: None
  ports: [{name: redis, port: 6379}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  namespace: shop
  name: store-a
  labels: {kubernetes.io/service-name: store}
addressType: IPv4
ports: [{name: redis, port: 6379}]
endpoints:
  - addresses: [10.244.2.9]
    nodeName: node-2
    conditions: {ready: true}
    targetRef: {kind: Pod, namespace: shop, name: store-0, uid: shop-store-0}
---
# This tenant has no Service `store`, so its pod is refused at that address.
apiVersion: v1
kind: Namespace
metadata:
  name: bank
  labels: {tenant: "true"}
---
apiVersion: v1
kind: Pod
metadata:
  namespace: bank
  name: web
  labels: {app: web}
spec: {nodeName: node-2}
status:
  podIPs: [{ip: 10.244.2.7}]
