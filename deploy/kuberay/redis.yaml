# No volume: Redis holds working state, which the run restores from its checkpoint.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: afresh-redis
spec:
  replicas: 1
  strategy:
    type: Recreate # two servers behind the Service would split the run's state
  selector:
    matchLabels:
      app.kubernetes.io/name: afresh-redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: afresh-redis
    spec:
      automountServiceAccountToken: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                  - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                  - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                  - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
      containers:
        - name: redis
          image: redis:7.4
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: afresh-redis, key: password}
          # The password comes on stdin, since any user of the node can read a command line.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<END
              requirepass $REDISCLI_AUTH
              maxmemory-policy noeviction
              save ""
              appendonly no
              END
          ports:
            - containerPort: 6379
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: afresh-redis
spec:
  selector:
    app.kubernetes.io/name: afresh-redis
  ports:
    - port: 6379
