{{- /*
Templates, since Helm never upgrades a chart's crds folder. It also refuses to adopt a template's
object that it did not create, so another project's CRD stops the install and is not replaced.
*/}}
{{- $workloadOf := dict "serviceroute.dev" "pods" "galactic.datumapis.com" "attachments" }}
{{- range regexSplit "(?m)^---$" (.Files.Get "files/crds.yaml") -1 }}
{{- with $crd := fromYaml . }}
{{- $workload := get $workloadOf $crd.spec.group | required (print "no workload uses " $crd.spec.group) }}
{{- $isTunnels := and (eq $crd.spec.names.kind "ServiceRouteNode") (eq $.Values.transport "vxlan") }}
{{- if and (or $isTunnels (has $workload $.Values.workloads)) (get $.Values.crds $workload) }}
{{- $kept := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
---
{{ merge $crd $kept | toYaml }}
{{- end }}
{{- end }}
{{- end }}
