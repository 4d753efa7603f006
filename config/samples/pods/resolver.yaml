# A resolver on each node, for the namespaces labelled dns=node-local.
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata:
  name: dns
spec:
  from:
    namespaceSelector:
      matchLabels: {dns: node-local}
  addresses: [169.254.53.53, "fd53::53"]
  to:
    service: {namespace: dns, name: resolver}
---
apiVersion: v1
kind: Namespace
metadata:
  name: dns
---
apiVersion: v1
kind: Service
metadata:
  name: resolver
  namespace: dns
spec:
  clusterIP: None
  # Each of the route's addresses needs producers of its own family.
  ipFamilyPolicy: PreferDualStack
  selector: {app: resolver}
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53, protocol: TCP}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: resolver
  namespace: dns
spec:
  selector:
    matchLabels: {app: resolver}
  template:
    metadata:
      labels: {app: resolver}
    spec:
      containers:
        - name: unbound
          image: alpine:3.20
          command:
            - sh
            - -ec
            - |
              command -v unbound || apk add --no-cache unbound
              cat >/tmp/unbound.conf <<END
              server:
                interface: 0.0.0.0
                interface: ::
                access-control: 0.0.0.0/0 allow
                access-control: ::/0 allow
                module-config: iterator
                username: ""
                chroot: ""
                directory: /tmp
                pidfile: ""
                local-zone: internal. static
                local-data: "hello.internal. A 192.0.2.1"
              forward-zone:
                name: .
                forward-addr: $(awk '/^nameserver/ { print $2; exit }' /etc/resolv.conf)
              END
              exec unbound -dd -c /tmp/unbound.conf
          readinessProbe:
            tcpSocket: {port: 53}
            periodSeconds: 1
          lifecycle:
            # It answers until the nodes have heard that it is stopping.
            preStop:
              sleep: {seconds: 5}
