# A pod whose name server is the route's address.
apiVersion: v1
kind: Namespace
metadata:
  name: apps
  labels: {dns: node-local}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: client
  namespace: apps
spec:
  selector:
    matchLabels: {app: client}
  template:
    metadata:
      labels: {app: client}
    spec:
      dnsPolicy: None
      dnsConfig:
        nameservers: [169.254.53.53]
      terminationGracePeriodSeconds: 1
      containers:
        - name: shell
          image: busybox:1.37
          command: [sleep, infinity]
