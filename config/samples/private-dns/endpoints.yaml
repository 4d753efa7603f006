# One tenant's DNS service, served by the shared resolvers. The address is unique to the tenant's VPC,
# which tells a resolver who is asking. ../grant-dns.sh replaces the quoted values.
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceEndpoint
metadata:
  name: dns-udp
spec:
  serviceClass: dns
  address: "fd70:100::10"
  port: 53
  protocol: udp
  deliveryMode: PreferNodeLocal
  attachmentSelector:
    matchLabels:
      resolver-pool: "shared"
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceEndpoint
metadata:
  name: dns-tcp
spec:
  serviceClass: dns
  address: "fd70:100::10"
  port: 53
  protocol: tcp
  deliveryMode: PreferNodeLocal
  attachmentSelector:
    matchLabels:
      resolver-pool: "shared"
