# A study of Parquet images on a Ray cluster that KubeRay starts, scales and removes. NOT RUN. README.md has the steps.
#
# The results and the cache go to S3, so they outlive the pods, which share no disk. The secret `libnbl-s3` has the keys.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: libnbl
spec:
  entrypoint: nbl run --dataset parquet:s3://BUCKET/photos --gpus 4 --out s3://BUCKET/runs/photos
  shutdownAfterJobFinishes: true
  backoffLimit: 2 # Each attempt gets a new cluster, and carries on from the cache.
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: { mode: token }
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext: &user { runAsUser: 1000, fsGroup: 1000 }
          volumes: &volumes
            - { name: data, emptyDir: {} } # Each pod downloads the weights for itself.
          containers:
            - name: ray
              image: REGISTRY/libnbl
              env: &env
                - { name: HF_HOME, value: /data/huggingface }
                - { name: NBL_DOWNLOADS, value: /data/downloads }
              envFrom: &keys
                - secretRef: { name: libnbl-s3 }
              volumeMounts: &mounts
                - { name: data, mountPath: /data }
              resources:
                limits: { cpu: "8", memory: 32Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            volumes: *volumes
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: REGISTRY/libnbl
                env: *env
                envFrom: *keys
                volumeMounts: *mounts
                resources:
                  limits: { cpu: "14", memory: 48Gi, nvidia.com/gpu: "1" }
