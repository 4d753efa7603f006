# Whom the agent serves: pods, attachments or both.
workloads: [pods]

image:
  repository: serviceroute
  # The chart's appVersion if empty.
  tag: ""
  # sha256:..., which takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# Upgrade updates these CRDs and uninstall keeps them. Each set comes only with its workload.
crds:
  # ClusterServiceRoute, and ServiceRouteNode, which attachments need too over vxlan.
  pods: true
  # The three galactic.datumapis.com kinds. Turn this off where Galactic installs them.
  attachments: true

ports:
  # Metrics and probes, on all of a node's addresses.
  metrics: 9180
  # For `serviceroute routes`, on a node's loopback.
  admin: 9181
  # Between the nodes, over UDP: VXLAN, and WireGuard on the next two.
  tunnel: 8479
  # The lookup server's pods and Service.
  lookup: 9182

# When WireGuard carries the tunnel: auto (between nodes that have it), required or off.
tunnelEncryption: auto
# How attachments reach other nodes: srv6 or vxlan. Pods always use VXLAN.
transport: srv6
# The interfaces that lead to the other nodes. Remote routes over srv6 need one.
fabricInterfaces: []
# Drop an attachment's request if the source is not its own. Pods are always checked.
checkSources: false
# The container runtime's NRI socket on the nodes. The agent mounts its folder.
nriSocket: /var/run/nri/nri.sock
# What holds back a confined pod while no agent runs: gate, an init container, or runtime, an annotation.
# Choose runtime only if NRI's default validator is on in every node's runtime. Elsewhere it holds nothing.
confinement: gate
# Write each flow and each drop to the agent's standard output, as a line of JSON.
flowLog: false

# For each node. The kernel charges the maps to the agent, so raise its memory with these.
maxRoutes: 65536
maxFlows: 262144
maxFlowsPerConsumer: 65536

# More variables for the agent, such as {name: SERVICEROUTE_LOG_FORMAT, value: json}.
extraEnv: []

resources:
  requests:
    cpu: 100m
    memory: 96Mi
  limits:
    memory: 512Mi

# Where the agent runs. Uninstall cleans only the nodes that these select at the time.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
# Only its nodeAffinity applies to the uninstall's pods.
affinity: {}

# For the agent's pods and the uninstall's.
podLabels: {}
podAnnotations: {}
# Empty for none. A system class comes with the ResourceQuota that GKE wants for it.
priorityClassName: system-node-critical
# The SELinux type of the containers that use bpf and the node's paths. Empty for the runtime's own.
seLinuxType: spc_t

# Or OnDelete. There is no surge, since only one agent can run on a node.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%

monitoring:
  # This and prometheusRule need the Prometheus Operator's CRDs.
  podMonitor:
    enabled: false
    interval: 30s
    # Whatever your Prometheus selects by.
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# It has no authentication. Its NetworkPolicy admits namespaces labelled serviceroute-lookup=allowed.
lookup:
  enabled: false
  replicas: 2
  extraEnv: []
  resources:
    requests:
      cpu: 20m
      memory: 64Mi
    limits:
      memory: 512Mi
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
