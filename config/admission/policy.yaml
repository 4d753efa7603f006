# A policy without consumerVPCRef selects consumers in every namespace. It can therefore conflict with
# any tenant's policy, and a conflict withdraws the routes of both.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: serviceroute-cell-wide-policies
  labels:
    app.kubernetes.io/name: serviceroute
spec:
  failurePolicy: Fail
  matchConstraints:
    # Neither DELETE nor the status subresource is matched.
    resourceRules:
      - apiGroups: [galactic.datumapis.com]
        apiVersions: [v1alpha1]
        resources: [serviceroutepolicies]
        operations: [CREATE, UPDATE]
  matchConditions:
    # An older policy must still be able to lose its finalizers.
    - name: spec-is-new
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    # The namespaces that may hold cell-wide policies.
    - name: namespaces
      expression: "['galactic-system']"
    - name: hasVPC
      expression: has(object.spec.consumerVPCRef) && object.spec.consumerVPCRef != null
  validations:
    - expression: variables.hasVPC || request.namespace in variables.namespaces
      reason: Forbidden
      message: set spec.consumerVPCRef; this namespace may not hold a policy for the whole cell
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: serviceroute-cell-wide-policies
  labels:
    app.kubernetes.io/name: serviceroute
spec:
  policyName: serviceroute-cell-wide-policies
  validationActions: [Deny]
