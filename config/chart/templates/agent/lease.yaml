apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serviceroute-lease
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
rules:
  # Each agent reports its state in a Lease, which `serviceroute status` and `wait` read.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: serviceroute-lease
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serviceroute-lease
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: {{ quote .Release.Namespace }}
