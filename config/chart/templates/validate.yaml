{{- /* What the schema cannot say, or cannot say clearly. */}}
{{- if eq (int .Values.ports.metrics) (int .Values.ports.admin) }}
{{- fail "ports.metrics and ports.admin must differ" }}
{{- end }}
{{- if has (dir .Values.nriSocket) (list "/" "/run" "/run/netns" "/var" "/var/run" "/var/run/netns") }}
{{- fail "nriSocket needs a folder of its own, since the agent mounts that folder" }}
{{- end }}
{{- range .Values.extraEnv }}
{{- if has .name (list "NODE_NAME" "SERVICEROUTE_AGENT_NAMESPACE" "SERVICEROUTE_PIN_DIR") }}
{{- fail (printf "extraEnv: the chart sets %s itself" .name) }}
{{- end }}
{{- end }}
{{- if hasPrefix "../" (.Files.Get "files/crds.yaml") }}
{{- fail "the chart's files are symbolic links: clone with `git clone -c core.symlinks=true`" }}
{{- end }}
