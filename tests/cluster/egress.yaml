# The cluster's DNS, which knows one host.
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: 10.96.0.10
  selector: {app: kube-dns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
---
apiVersion: v1
kind: Pod
metadata: {name: kube-dns, namespace: kube-system, labels: {app: kube-dns}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: unbound
      image: tools:lab
      command: [sh, -ec, 'echo "$CONFIG" >/tmp/unbound.conf; exec unbound -dd -c /tmp/unbound.conf']
      readinessProbe: {tcpSocket: {port: 53}, periodSeconds: 1}
      env:
        - name: CONFIG
          value: |
            server:
              interface: 0.0.0.0
              access-control: 0.0.0.0/0 allow
              module-config: iterator
              username: ""
              chroot: ""
              directory: /tmp
              pidfile: ""
              local-zone: . static
              local-data: "example.com. A 203.0.113.10"
---
# Confined too, but the gateway allows it nothing.
apiVersion: v1
kind: Namespace
metadata:
  name: guests
  labels: {serviceroute.dev/confined: "true", pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: guest, namespace: guests}
---
apiVersion: v1
kind: Pod
metadata: {name: guest, namespace: guests}
spec:
  serviceAccountName: guest
  terminationGracePeriodSeconds: 1
  initContainers:
    - {name: early, image: "tools:lab", command: ["true"], securityContext: &restricted {
        runAsNonRoot: true, runAsUser: 1000, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]},
        seccompProfile: {type: RuntimeDefault}}}
  containers:
    - {name: shell, image: "tools:lab", command: [sleep, infinity], securityContext: *restricted}
