apiVersion: apps/v1
kind: Deployment
metadata:
  name: serviceroute-lookup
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
      # This Deployment's own Service would set SERVICEROUTE_LOOKUP_* variables.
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
          image: serviceroute:0.2.0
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
            requests:
              cpu: 20m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
