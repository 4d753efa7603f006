apiVersion: v1
kind: Service
metadata:
  name: serviceroute-lookup
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: lookup
spec:
  selector:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: lookup
  ports:
    - name: http
      port: 9182
      targetPort: http
