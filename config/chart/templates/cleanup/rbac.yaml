apiVersion: v1
kind: ServiceAccount
metadata:
  name: serviceroute-cleanup
  namespace: {{ quote .Release.Namespace }}
  {{- include "serviceroute.cleanupHook" -2 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serviceroute-cleanup
  namespace: {{ quote .Release.Namespace }}
  {{- include "serviceroute.cleanupHook" -2 | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [serviceroute-cleanup]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: serviceroute-cleanup
  namespace: {{ quote .Release.Namespace }}
  {{- include "serviceroute.cleanupHook" -1 | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serviceroute-cleanup
subjects:
  - kind: ServiceAccount
    name: serviceroute-cleanup
    namespace: {{ quote .Release.Namespace }}
