{{- if has "attachments" .Values.workloads -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
rules:
  - apiGroups: [galactic.datumapis.com]
    resources:
      - bgprouters
      - bgpvrfinstances
      - serviceendpointproducerreports
      - serviceendpoints
      - serviceroutepolicies
      - vpcattachments
      - vpcs
    verbs: [list, watch]
  # The Accepted condition and this node's acknowledgment.
  - apiGroups: [galactic.datumapis.com]
    resources: [serviceroutepolicies/status]
    verbs: [patch]
  # Reports are written by server-side apply, which needs `create` for the first write.
  - apiGroups: [galactic.datumapis.com]
    resources: [serviceendpointproducerreports]
    verbs: [create, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # The Node owns its agent's Lease, which then goes with it.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: {{ quote .Release.Namespace }}
{{- end }}
