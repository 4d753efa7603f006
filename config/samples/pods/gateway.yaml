# Stock nginx as the one way out of confined namespaces. It logs each caller, and allows each namespace its own ports.
apiVersion: v1
kind: Namespace
metadata:
  name: egress
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: gateway, namespace: egress}
data:
  nginx.conf: |
    daemon off;
    pid /dev/shm/nginx.pid;
    events { worker_connections 8192; }
    stream {
      # Add your cluster's own ranges as private, if they are not among these.
      geo $proxy_protocol_server_addr $network {
        default        private;
        0.0.0.0/1      public;
        128.0.0.0/1    public;
        2000::/3       public;
        0.0.0.0/8      private;
        10.0.0.0/8     private;
        100.64.0.0/10  private;
        127.0.0.0/8    private;
        169.254.0.0/16 private;
        172.16.0.0/12  private;
        192.168.0.0/16 private;
      }
      map $proxy_protocol_server_addr $dialled {
        ~:      [$proxy_protocol_server_addr]:$proxy_protocol_server_port;
        default $proxy_protocol_server_addr:$proxy_protocol_server_port;
      }
      # A line for each namespace, network and port that is allowed.
      map "$proxy_protocol_tlv_0xE0 $network $proxy_protocol_server_port" $verdict {
        "untrusted public 80"  allowed;
        "untrusted public 443" allowed;
        default                denied;
      }
      map $verdict $upstream {
        allowed $dialled;
        denied  "";
      }
      log_format callers '$proxy_protocol_tlv_0xE0/$proxy_protocol_tlv_0xE1 -> $dialled $verdict, $bytes_sent bytes';
      server {
        listen [::]:15001 ipv6only=off proxy_protocol;
        # The kubelet's probes send no header.
        access_log /dev/stdout callers if=$proxy_protocol_tlv_0xE0;
        error_log stderr crit;
        proxy_pass $upstream;
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway, namespace: egress}
spec:
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nginx
          image: nginx:1.28
          command: [nginx, -e, stderr, -c, /config/nginx.conf]
          readinessProbe:
            tcpSocket: {port: 15001}
            periodSeconds: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: config, mountPath: /config}]
      volumes: [{name: config, configMap: {name: gateway}}]
---
apiVersion: v1
kind: Service
metadata: {name: gateway, namespace: egress}
spec:
  clusterIP: None
  ipFamilyPolicy: PreferDualStack
  selector: {app: gateway}
  ports: [{name: captured, port: 15001}]
---
# The agent keeps all else off that port. This does so for a gateway that starts while its agent is down.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: only-routes, namespace: egress}
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: v1
kind: Namespace
metadata:
  name: untrusted
  labels: {serviceroute.dev/confined: "true"}
---
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata: {name: confined-dns}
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
apiVersion: serviceroute.dev/v1alpha1
kind: ClusterServiceRoute
metadata: {name: confined-egress}
spec:
  from:
    namespaceSelector: {matchLabels: {serviceroute.dev/confined: "true"}}
  addresses: [0.0.0.0/0, "::/0"]
  ports: [{port: 1, endPort: 65535, servicePort: captured}]
  to:
    service: {namespace: egress, name: gateway}
    proxyProtocol: true
---
# A new namespace gets its default account only after a moment, and refuses pods until then.
apiVersion: v1
kind: ServiceAccount
metadata: {name: job, namespace: untrusted}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Pod
metadata: {name: job, namespace: untrusted}
spec:
  serviceAccountName: job
  terminationGracePeriodSeconds: 1
  # Where the cluster serves MutatingAdmissionPolicy, the chart adds this. Its image is the agent's.
  initContainers:
    - name: serviceroute-gate
      image: serviceroute:0.3.0
      args: [gate]
  containers:
    - name: shell
      image: buildpack-deps:bookworm-scm
      command: [sleep, infinity]
