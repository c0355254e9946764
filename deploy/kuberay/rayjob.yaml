apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: afresh
spec:
  entrypoint: sh /project/train.sh
  backoffLimit: 3 # each retry makes a new cluster and resumes from the volume
  shutdownAfterJobFinishes: true

  submitterPodTemplate:
    metadata:
      labels:
        app.kubernetes.io/name: afresh-submitter
    spec:
      restartPolicy: Never
      # The spot labels of Karpenter, EKS, GKE and AKS. NotIn also admits a node without the label.
      affinity: &not-on-spot
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                  - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                  - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                  - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
      securityContext: &unprivileged
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: submitter
          image: afresh
          resources:
            requests: {cpu: 200m, memory: 512Mi}
            limits: {memory: 1Gi}

  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token # KubeRay makes the token and gives it to each pod
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300 # outlasts an actor's restart

    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # only the supervisor runs here
      template:
        metadata:
          labels: &ray-pod
            app.kubernetes.io/name: afresh-ray
        spec:
          affinity: *not-on-spot
          securityContext: *unprivileged
          terminationGracePeriodSeconds: 600 # a step and a checkpoint
          containers:
            - name: ray
              image: afresh
              env:
                - name: RUN_DIR
                  value: /runs/first
                - name: AFRESH_REDIS_PASSWORD
                  valueFrom:
                    secretKeyRef: {name: afresh-redis, key: password}
                - name: AFRESH_REDIS_URL
                  value: redis://:$(AFRESH_REDIS_PASSWORD)@afresh-redis:6379
                - name: RAY_JOB_STOP_WAIT_TIME_S # Ray kills a stopped job after 3 s otherwise
                  value: "600"
              envFrom: &credentials
                - secretRef: {name: afresh-credentials, optional: true}
              lifecycle:
                # Kubernetes signals Ray, not the job, so the checkpoint must come first.
                preStop:
                  exec:
                    command: [sh, -c, 'touch "$HOME/.evicted"; afresh stop "$RUN_DIR" || true']
              resources:
                requests: {cpu: "4", memory: 24Gi}
                limits: {cpu: "4", memory: 24Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
                - {name: project, mountPath: /project, readOnly: true}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: afresh-runs}
            - name: project
              configMap: {name: afresh-project}

    workerGroupSpecs:
      - groupName: learner
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        # Here and not in rayStartParams, where the autoscaler ignores them.
        labels:
          role: learner
        rayStartParams: {}
        template:
          metadata:
            labels: *ray-pod
          spec:
            affinity: *not-on-spot
            securityContext: *unprivileged
            terminationGracePeriodSeconds: 600
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists}
            containers:
              - name: ray
                image: afresh
                envFrom: *credentials
                lifecycle:
                  # All pods of a deleted cluster end at once, and the last checkpoint needs the learner.
                  preStop:
                    exec:
                      command: [sh, -c, "while pgrep -f ^ray::LearnerShell; do sleep 1; done"]
                resources:
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}

      - groupName: rollout
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        labels:
          role: rollout
          ray.io/market-type: spot # nothing keeps these pods off spot nodes
        rayStartParams: {}
        template:
          metadata:
            labels: *ray-pod
          spec:
            securityContext: *unprivileged
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists}
              - {key: cloud.google.com/gke-spot, operator: Exists}
              - {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
            containers:
              - name: ray
                image: afresh
                envFrom: *credentials
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
