# The server asks for no credentials and describes every pod, so only labelled namespaces reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: serviceroute-lookup
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: lookup
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: serviceroute
      app.kubernetes.io/component: lookup
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              serviceroute-lookup: allowed
      ports:
        - port: http
          protocol: TCP
