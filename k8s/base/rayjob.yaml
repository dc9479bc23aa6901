apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestra
spec:
  entrypoint: orchestra pretrain /etc/orchestra/recipe.yaml
  submissionMode: K8sJobMode
  # Each retry gets a new cluster, and resumes the run that the recipe names.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Only the driver runs here.
        num-gpus: "0"
        object-store-memory: "500000000"
      template:
        metadata:
          labels: &labels
            app: orchestra
          annotations: &stay
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          affinity: &off-spot-nodes
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                      - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                      - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                      - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
          automountServiceAccountToken: false
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          terminationGracePeriodSeconds: 300
          containers:
            - name: ray
              image: orchestra:cpu
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              env:
                # SIGTERM reaches only `ray start`. The run saves while Ray drains the node.
                - &drain {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "280"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "280"}
              resources:
                limits: {cpu: "2", memory: 8Gi, ephemeral-storage: 30Gi}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: scratch, mountPath: /tmp}
                - {name: recipe, mountPath: /etc/orchestra, readOnly: true}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 1Gi}
            - name: scratch
              emptyDir: {}
            - name: recipe
              configMap: {name: orchestra-recipe}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "500000000"
        template:
          metadata:
            labels: *labels
          spec:
            tolerations: []
            automountServiceAccountToken: false
            securityContext: *non-root
            terminationGracePeriodSeconds: 300
            containers:
              - name: ray
                image: orchestra:cpu
                securityContext: *unprivileged
                env:
                  - *drain
                resources:
                  # The disk holds Ray's logs, spills and cluster.cache_gb.
                  limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 50Gi}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: scratch, mountPath: /tmp}
            volumes:
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 8Gi}
              - name: scratch
                emptyDir: {}
  # KubeRay's own submitter does not meet the restricted profile.
  submitterPodTemplate:
    metadata:
      labels: *labels
      annotations: *stay
    spec:
      restartPolicy: Never
      affinity: *off-spot-nodes
      automountServiceAccountToken: false
      securityContext: *non-root
      containers:
        - name: submitter
          image: orchestra:cpu
          securityContext: *unprivileged
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
