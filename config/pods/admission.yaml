# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/agent/admission.yaml
# All agents share one account, but a pod's token names its node. So a node that is taken over cannot
# publish a key in another's name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: serviceroute-own-node
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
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
# Source: serviceroute/templates/agent/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: serviceroute-own-node
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
spec:
  policyName: serviceroute-own-node
  validationActions: [Deny]
