{{/* Takes the component. Selectors use these too, so they hold no release or version. */}}
{{- define "serviceroute.labels" -}}
app.kubernetes.io/name: serviceroute
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "serviceroute.image" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Takes the component, and the values that hold a pod's labels and annotations. */}}
{{- define "serviceroute.podMetadata" -}}
{{- $own := include "serviceroute.labels" (first .) -}}
{{- $values := last . -}}
labels: {{- nindent 2 $own }}
  {{- range $key, $value := $values.podLabels }}
  {{- if hasKey (fromYaml $own) $key }}
  {{- fail (printf "podLabels: the chart selects its pods by %s" $key) }}
  {{- end }}
  {{ quote $key }}: {{ quote $value }}
  {{- end }}
{{- with $values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* `helm upgrade --reuse-values` hides values that are new in values.yaml, so templates repeat their defaults. */}}
{{- define "serviceroute.priorityClass" -}}
{{ dig "priorityClassName" "system-node-critical" .Values.AsMap }}
{{- end }}

{{/* Takes the root. It is empty unless the pods' class needs a quota. */}}
{{- define "serviceroute.quota" -}}
{{- $class := include "serviceroute.priorityClass" . -}}
{{- if hasPrefix "system-" $class -}}
# GKE admits this class only beside a quota for it. The number is not meant as a limit.
hard:
  pods: 1M
scopeSelector:
  matchExpressions:
    - scopeName: PriorityClass
      operator: In
      values: [{{ $class }}]
{{- end }}
{{- end }}

{{- define "serviceroute.seLinux" -}}
{{- with dig "seLinuxType" "spc_t" .Values.AsMap -}}
# SELinux denies an ordinary container bpf and the node's paths.
seLinuxOptions:
  type: {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes the root, and the values that place a pod. */}}
{{- define "serviceroute.podSettings" -}}
{{- $root := first . -}}
{{- $values := last . -}}
# A Service's variables could collide with the SERVICEROUTE_* settings.
enableServiceLinks: false
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/*
The agent's settings. Each row has a value's name, its variable, its text and the agent's own default,
which is left out as it is in the kustomize folders.
*/}}
{{- define "serviceroute.settings" -}}
{{- $v := .Values -}}
{{- /* YAML reads a bare off as false. */ -}}
{{- $encryption := eq (toString $v.tunnelEncryption) "false" | ternary "off" ($v.tunnelEncryption | default "auto") -}}
{{- range list
  (list "workloads" "WORKLOADS" ($v.workloads | sortAlpha | join ",") "attachments")
  (list "ports.metrics" "METRICS_ADDR" (printf "[::]:%d" (int $v.ports.metrics)) "[::]:9180")
  (list "ports.admin" "ADMIN_ADDR" (printf "127.0.0.1:%d" (int $v.ports.admin)) "127.0.0.1:9181")
  (list "ports.tunnel" "TUNNEL_PORT" (int $v.ports.tunnel) "8479")
  (list "tunnelEncryption" "TUNNEL_ENCRYPTION" $encryption "auto")
  (list "transport" "TRANSPORT" $v.transport "srv6")
  (list "fabricInterfaces" "FABRIC_INTERFACE" (join "," $v.fabricInterfaces) "")
  (list "checkSources" "CHECK_SOURCES" $v.checkSources "false")
  (list "nriSocket" "NRI_SOCKET" $v.nriSocket "/var/run/nri/nri.sock")
  (list "flowLog" "FLOW_LOG" ($v.flowLog | default false) "false")
  (list "maxRoutes" "MAX_ROUTES" (int $v.maxRoutes) "65536")
  (list "maxFlows" "MAX_FLOWS" (int $v.maxFlows) "262144")
  (list "maxFlowsPerConsumer" "MAX_FLOWS_PER_CONSUMER" (int $v.maxFlowsPerConsumer) "65536")
}}
{{- $value := index . 0 }}
{{- $variable := print "SERVICEROUTE_" (index . 1) }}
{{- $text := toString (index . 2) }}
{{- range $v.extraEnv }}
{{- if eq .name $variable }}
{{- fail (printf "extraEnv: set the value %s in place of %s" $value $variable) }}
{{- end }}
{{- end }}
{{- if ne $text (index . 3) }}
- name: {{ $variable }}
  value: {{ quote $text }}
{{- end }}
{{- end }}
{{- end }}

{{/* The agent's nodes. A rule about other pods could keep the uninstall off one of them. */}}
{{- define "serviceroute.cleanupPodSettings" -}}
{{- $affinity := pick (.Values.affinity | default dict) "nodeAffinity" -}}
{{ include "serviceroute.podSettings" (list . (set (pick .Values "nodeSelector" "tolerations") "affinity" $affinity)) }}
{{- end }}

{{/* Takes the weight. Helm deletes succeeded hooks only after the last has run. */}}
{{- define "serviceroute.cleanupHook" -}}
labels: {{- include "serviceroute.labels" "cleanup" | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
