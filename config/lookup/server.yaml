# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/lookup/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serviceroute-lookup
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: lookup
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: serviceroute
      app.kubernetes.io/component: lookup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: serviceroute
        app.kubernetes.io/component: lookup
    spec:
      serviceAccountName: serviceroute-lookup
      # A Service's variables could collide with the SERVICEROUTE_* settings.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: serviceroute
              app.kubernetes.io/component: lookup
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: lookup
          image: "serviceroute:0.3.0"
          imagePullPolicy: IfNotPresent
          args: [lookup-server, --listen, "[::]:9182"]
          ports:
            - name: http
              containerPort: 9182
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 20m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
---
# Source: serviceroute/templates/lookup/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: serviceroute-lookup
  namespace: "serviceroute-system"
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
---
# Source: serviceroute/templates/lookup/networkpolicy.yaml
# The server asks for no credentials and describes every pod, so only labelled namespaces reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: serviceroute-lookup
  namespace: "serviceroute-system"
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
