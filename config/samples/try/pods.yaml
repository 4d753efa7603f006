# A resolver and its client, as ordinary pods. docs/private-dns.md connects them.
apiVersion: v1
kind: Namespace
metadata:
  name: serviceroute-try
---
# A new namespace gets its default account only after a moment, and refuses pods until then.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: try
  namespace: serviceroute-try
automountServiceAccountToken: false
---
apiVersion: v1
kind: Pod
metadata:
  name: resolver
  namespace: serviceroute-try
  labels:
    app.kubernetes.io/name: resolver
spec:
  serviceAccountName: try
  terminationGracePeriodSeconds: 1
  containers:
    - name: dnsmasq
      image: docker.io/library/alpine:3.20
      imagePullPolicy: IfNotPresent
      command:
        - sh
        - -ec
        - |
          command -v dnsmasq || apk add --no-cache dnsmasq
          exec dnsmasq --no-daemon --user= --conf-file=/dev/null --no-resolv --no-hosts \
            --log-queries --local=/internal/ --host-record=hello.internal,192.0.2.1
      readinessProbe:
        exec:
          command: [nslookup, hello.internal, 127.0.0.1]
        periodSeconds: 3
        timeoutSeconds: 3
---
apiVersion: v1
kind: Pod
metadata:
  name: client
  namespace: serviceroute-try
spec:
  serviceAccountName: try
  terminationGracePeriodSeconds: 1
  # A route to another node would need an SRv6 fabric.
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: resolver
  containers:
    - name: shell
      image: docker.io/library/alpine:3.20
      imagePullPolicy: IfNotPresent
      command: [sleep, infinity]
