# Lets the VPC's attachments that are labelled dns=private reach the endpoints at the frontend, which
# is the same for every tenant. ../grant-dns.sh replaces the quoted values.
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceRoutePolicy
metadata:
  name: dns-udp
spec:
  serviceRef:
    name: dns-udp
  consumerVPCRef:
    name: "main"
    uid: "the-uid-of-the-vpc"
  attachmentSelector:
    matchLabels:
      dns: private
  frontend:
    address: "fd53::53"
  authorization:
    persistent: true
---
apiVersion: galactic.datumapis.com/v1alpha1
kind: ServiceRoutePolicy
metadata:
  name: dns-tcp
spec:
  serviceRef:
    name: dns-tcp
  consumerVPCRef:
    name: "main"
    uid: "the-uid-of-the-vpc"
  attachmentSelector:
    matchLabels:
      dns: private
  frontend:
    address: "fd53::53"
  authorization:
    persistent: true
