{{- if or (has "pods" .Values.workloads) (eq .Values.transport "vxlan") -}}
# All agents share one account, but a pod's token names its node. So a node that is taken over cannot
# publish a key in another's name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: serviceroute-own-node
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [serviceroute.dev]
        apiVersions: ["*"]
        resources: [serviceroutenodes]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username.endsWith(':serviceroute') && request.userInfo.username.startsWith('system:serviceaccount:')
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      reason: Forbidden
      message: an agent may write only the ServiceRouteNode of the node that its token names
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: serviceroute-own-node
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
spec:
  policyName: serviceroute-own-node
  validationActions: [Deny]
{{- end }}
