{{- if has "pods" .Values.workloads -}}
{{- $gated := ne (toString .Values.confinement) "runtime" -}}
# No container of a confined pod may run before its node has confined it, even with the agent down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: serviceroute-confined
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: apps/v1, kind: DaemonSet}
  matchConstraints:
    namespaceSelector:
      matchLabels: {serviceroute.dev/confined: "true"}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/ephemeralcontainers]
        operations: [CREATE, UPDATE]
  variables:
    - name: isNew
      expression: request.operation == 'CREATE'
    {{- if $gated }}
    - name: image
      expression: params.spec.template.spec.containers[0].image
    - name: first
      expression: object.spec.initContainers[0]
    # A pod from before the label has no gate, and may still be edited.
    - name: needsGate
      expression: variables.isNew || oldObject.spec.?initContainers[?0].?name.orValue('') == 'serviceroute-gate'
    {{- end }}
  validations:
    - expression: "!variables.isNew || !object.spec.?hostNetwork.orValue(false)"
      message: a pod on the host's network cannot be confined, so remove spec.hostNetwork
    {{- if $gated }}
    # Any tag will do, so that an upgrade refuses no workload. Only a release with a gate lets it pass.
    - expression: >-
        !variables.needsGate || (
          size(object.spec.?initContainers.orValue([])) > 0 &&
          variables.first.name == 'serviceroute-gate' &&
          variables.first.image.find('^([^@]*/)?[^:@/]+') == variables.image.find('^([^@]*/)?[^:@/]+') &&
          variables.first.?args.orValue([]) == ['gate'] &&
          !has(variables.first.command) && !has(variables.first.restartPolicy) &&
          !has(variables.first.envFrom) && !has(variables.first.volumeDevices) &&
          variables.first.?env.orValue([]).all(variable, !variable.name.startsWith('LD_')) &&
          variables.first.?volumeMounts.orValue([]).all(mount,
            mount.mountPath.startsWith('/var/run/secrets/') && !mount.mountPath.contains('..')))
      messageExpression: >-
        'a confined pod must start with the gate, unaltered. Put this first in spec.initContainers: ' +
        '{name: serviceroute-gate, image: "' + variables.image + '", args: [gate], securityContext: ' +
        '{runAsNonRoot: true, runAsUser: 65532, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, ' +
        'seccompProfile: {type: RuntimeDefault}}}'
    # The kubelet starts these without waiting for the init containers.
    - expression: >-
        request.?subResource.orValue('') != 'ephemeralcontainers' || !variables.needsGate ||
        oldObject.status.?initContainerStatuses[?0].?state.?terminated.?exitCode.orValue(1) == 0
      message: a confined pod takes ephemeral containers only once its gate has passed
    {{- else }}
    # A longer key, for the pod or for one container, would take the place of this one.
    - expression: >-
        (!variables.isNew && !('required-plugins.noderesource.dev' in oldObject.metadata.?annotations.orValue({}))) || (
          object.metadata.?annotations[?'required-plugins.noderesource.dev'].orValue('') == '["serviceroute"]' &&
          object.metadata.annotations.all(key, !key.startsWith('required-plugins.noderesource.dev/')))
      message: >-
        a confined pod must require the agent. Add this to metadata.annotations, and no other key that starts like it:
        required-plugins.noderesource.dev: '["serviceroute"]'
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: serviceroute-confined
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
spec:
  policyName: serviceroute-confined
  validationActions: [Deny]
  # The gate runs the agent's image, however that was set.
  paramRef:
    name: serviceroute
    namespace: {{ quote .Release.Namespace }}
    parameterNotFoundAction: Deny
{{- end }}
