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
---
# Source: serviceroute/templates/agent/confinement.yaml
# No container of a confined pod may run before its node has confined it, even with the agent down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: serviceroute-confined
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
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
    - name: image
      expression: params.spec.template.spec.containers[0].image
    - name: first
      expression: object.spec.initContainers[0]
    # A pod from before the label has no gate, and may still be edited.
    - name: needsGate
      expression: variables.isNew || oldObject.spec.?initContainers[?0].?name.orValue('') == 'serviceroute-gate'
  validations:
    - expression: "!variables.isNew || !object.spec.?hostNetwork.orValue(false)"
      message: a pod on the host's network cannot be confined, so remove spec.hostNetwork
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
---
# Source: serviceroute/templates/agent/confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: serviceroute-confined
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
spec:
  policyName: serviceroute-confined
  validationActions: [Deny]
  # The gate runs the agent's image, however that was set.
  paramRef:
    name: serviceroute
    namespace: "serviceroute-system"
    parameterNotFoundAction: Deny
