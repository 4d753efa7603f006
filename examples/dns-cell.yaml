# A cell of two nodes, in which two tenants share one resolver. It needs no cluster:
#
#   serviceroute plan -f examples/dns-cell.yaml
#   serviceroute explain shop/worker -f examples/dns-cell.yaml
#
# In a cluster, the API server assigns the UIDs and the platform writes the status fields.

# The resolver, on node-1.
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPCAttachment
metadata:
  namespace: infra
  name: resolver
  labels: {app: resolver}
spec:
  vpc: {name: services}
  interface: {name: eth0, addresses: ["fd20::10/64"]}
status:
  node: node-1
  vpc: z
  vpcAttachment: "1"
  hostInterface: veth-resolver
  conditions: [{type: Ready, status: "True"}, {type: Programmed, status: "True"}]
---
# Tenant shop. Its endpoint's address tells the resolver which tenant is asking.
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPC
metadata: {namespace: shop, name: prod, uid: shop-prod}
spec: {networks: ["fd10::/48"]}
status: {vpc: 1c}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceEndpoint
metadata: {namespace: shop, name: dns}
spec:
  serviceClass: dns
  address: "fd99:1::53"
  protocol: udp
  port: 53
  deliveryMode: PreferNodeLocal
  attachmentSelector: {matchLabels: {app: resolver}}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceRoutePolicy
metadata: {namespace: shop, name: dns}
spec:
  serviceRef: {name: dns}
  consumerVPCRef: {name: prod, uid: shop-prod}
  attachmentSelector: {matchLabels: {resolver: shared}}
  frontend: {address: "fd53::53"}
  authorization: {persistent: true}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPCAttachment
metadata:
  namespace: shop
  name: api
  labels: {resolver: shared}
spec:
  vpc: {name: prod}
  interface: {name: eth0, addresses: ["fd10::a/64"]}
status:
  node: node-1
  vpc: 1c
  vpcAttachment: "1"
  hostInterface: veth-shop-api
  conditions: [{type: Ready, status: "True"}, {type: Programmed, status: "True"}]
---
# node-2 has no resolver, so this consumer's queries cross the fabric.
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPCAttachment
metadata:
  namespace: shop
  name: worker
  labels: {resolver: shared}
spec:
  vpc: {name: prod}
  interface: {name: eth0, addresses: ["fd10::b/64"]}
status:
  node: node-2
  vpc: 1c
  vpcAttachment: "2"
  hostInterface: veth-shop-work
  conditions: [{type: Ready, status: "True"}, {type: Programmed, status: "True"}]
---
# Tenant bank dials the same frontend, and its workload has the same address as shop/api.
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPC
metadata: {namespace: bank, name: prod, uid: bank-prod}
spec: {networks: ["fd10::/48"]}
status: {vpc: 2B}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceEndpoint
metadata: {namespace: bank, name: dns}
spec:
  serviceClass: dns
  address: "fd99:2::53"
  protocol: udp
  port: 53
  deliveryMode: PreferNodeLocal
  attachmentSelector: {matchLabels: {app: resolver}}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceRoutePolicy
metadata: {namespace: bank, name: dns}
spec:
  serviceRef: {name: dns}
  consumerVPCRef: {name: prod, uid: bank-prod}
  attachmentSelector: {matchLabels: {resolver: shared}}
  frontend: {address: "fd53::53"}
  authorization: {persistent: true}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: VPCAttachment
metadata:
  namespace: bank
  name: ledger
  labels: {resolver: shared}
spec:
  vpc: {name: prod}
  interface: {name: eth0, addresses: ["fd10::a/64"]}
status:
  node: node-1
  vpc: 2B
  vpcAttachment: "1"
  hostInterface: veth-bank
  conditions: [{type: Ready, status: "True"}, {type: Programmed, status: "True"}]
---
# Rejected: it asks for TCP, and the endpoint offers UDP.
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceRoutePolicy
metadata: {namespace: bank, name: dns-tcp}
spec:
  serviceRef: {name: dns}
  consumerVPCRef: {name: prod, uid: bank-prod}
  attachmentSelector: {matchLabels: {resolver: shared}}
  frontend: {address: "fd53::53"}
  authorization: {persistent: true}
  protocolPorts: [{protocol: tcp, port: 53}]
---
# Each end of the remote path needs a SID, from its node's router and its VPC's VRF there.
apiVersion: galactic.datumapis.com/v1alpha1
kind: BGPRouter
metadata: {namespace: galactic-system, name: node-1}
spec: {targetRef: {name: node-1}, srv6Locator: "2001:db8:5e::/48", nodeID: 1}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: BGPRouter
metadata: {namespace: galactic-system, name: node-2}
spec: {targetRef: {name: node-2}, srv6Locator: "2001:db8:5e::/48", nodeID: 2}
---
# A VRF's name starts with the VPC's identity in hex: z is 23, and 1c is 4a.
apiVersion: galactic.datumapis.com/v1alpha1
kind: BGPVRFInstance
metadata: {namespace: galactic-system, name: 23-node-1}
spec: {routerRef: {name: node-1}, vrfID: 10}
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: BGPVRFInstance
metadata: {namespace: galactic-system, name: 4a-node-2}
spec: {routerRef: {name: node-2}, vrfID: 20}
