apiVersion: v2
name: serviceroute
description: Private routes from pods and isolated VPCs to shared services
type: application
version: 0.3.0
appVersion: 0.3.0
# The CRDs use CEL's isIP.
kubeVersion: ">=1.31.0-0"
keywords: [ebpf, networking]
