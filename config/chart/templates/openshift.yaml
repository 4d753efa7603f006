{{- /* Takes the root, an account, the SecurityContextConstraints that it may use, and more metadata. */}}
{{- define "serviceroute.scc" }}
{{- $namespace := quote (first .).Release.Namespace }}
{{- $account := index . 1 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $account }}-scc
  namespace: {{ $namespace }}
  {{- last . | nindent 2 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ index . 2 }}]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $account }}-scc
  namespace: {{ $namespace }}
  {{- last . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $account }}-scc
subjects:
  - kind: ServiceAccount
    name: {{ $account }}
    namespace: {{ $namespace }}
{{- end }}

{{- define "serviceroute.sccLabels" -}}
labels: {{- include "serviceroute.labels" . | nindent 2 }}
{{- end }}

{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- /* No other built-in one allows these capabilities. The containers still get only what they ask for. */}}
{{- include "serviceroute.scc" (list . "serviceroute" "privileged" (include "serviceroute.sccLabels" "agent")) }}
{{- include "serviceroute.scc" (list . "serviceroute-cleanup" "privileged" (include "serviceroute.cleanupHook" -1)) }}
{{- if .Values.lookup.enabled }}
{{- /* The default one refuses a fixed user ID. */}}
{{- include "serviceroute.scc" (list . "serviceroute-lookup" "nonroot-v2" (include "serviceroute.sccLabels" "lookup")) }}
{{- end }}
{{- end }}
