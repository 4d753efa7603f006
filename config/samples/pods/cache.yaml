# A cache for the sandboxes of docs/recipes.md. Nothing here knows of the route.
apiVersion: v1
kind: Namespace
metadata:
  name: data
---
apiVersion: v1
kind: Service
metadata:
  name: cache
  namespace: data
spec:
  selector: {app: cache}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cache
  namespace: data
spec:
  replicas: 2
  selector:
    matchLabels: {app: cache}
  template:
    metadata:
      labels: {app: cache}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: cache}
          matchLabelKeys: [pod-template-hash]
      terminationGracePeriodSeconds: 300
      containers:
        - name: redis
          image: redis:7
          args: [redis-server, --save, "", --protected-mode, "no"]
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 1
          lifecycle:
            # It serves until the nodes have heard that it is stopping, and then until its last client has left.
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - sleep 5; while [ "$(redis-cli client list | wc -l)" -gt 1 ]; do sleep 1; done
