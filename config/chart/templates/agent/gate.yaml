{{- $version := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- if and $version (has "pods" .Values.workloads) -}}
# Adds what the policy serviceroute-confined asks of a confined pod.
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: serviceroute-gate
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
spec:
  failurePolicy: Fail
  # A webhook may put its own init container first.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    namespaceSelector:
      matchLabels: {serviceroute.dev/confined: "true"}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  {{- if eq (toString .Values.confinement) "runtime" }}
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{metadata: Object.metadata{annotations: {'required-plugins.noderesource.dev': '["serviceroute"]'}}}
  {{- else }}
  variables:
    - name: place
      expression: object.spec.?initContainers.orValue([]).map(container, container.name).indexOf('serviceroute-gate')
  mutations:
    # It has limits, since a namespace's quota may admit no container without them.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.place >= 0
          ? [JSONPatch{op: 'move', from: '/spec/initContainers/' + string(variables.place), path: '/spec/initContainers/0'}]
          : (has(object.spec.initContainers) ? [] : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}]) +
            [JSONPatch{op: 'add', path: '/spec/initContainers/0', value: Object.spec.initContainers{
              name: 'serviceroute-gate',
              image: {{ (include "serviceroute.image" . | fromYaml).image | quote }},
              imagePullPolicy: 'IfNotPresent',
              args: ['gate'],
              resources: Object.spec.initContainers.resources{
                requests: {'cpu': '10m', 'memory': '16Mi'},
                limits: {'cpu': '500m', 'memory': '64Mi'}},
              securityContext: Object.spec.initContainers.securityContext{
                runAsNonRoot: true,
                runAsUser: 65532,
                allowPrivilegeEscalation: false,
                capabilities: Object.spec.initContainers.securityContext.capabilities{drop: ['ALL']},
                seccompProfile: Object.spec.initContainers.securityContext.seccompProfile{type: 'RuntimeDefault'}}}}]
  {{- end }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: serviceroute-gate
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
spec:
  policyName: serviceroute-gate
{{- end }}
