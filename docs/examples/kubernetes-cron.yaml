# Two CronJobs. Set your image (see Dockerfile) and your volume claims, and alert on failed Jobs.
#
# Every hour: fail if a checkpoint is damaged, or if the newest whole one is over two hours old.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: ckptbench-verify
spec:
  schedule: "0 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          # Use your training job's user. There is no fsGroup, which would change its files.
          securityContext: { runAsNonRoot: true, runAsUser: 1000 }
          containers:
            - name: verify
              image: registry.example.com/ckptbench:3.0
              args: [verify, --max-age=2h, /checkpoints/run-7]
              resources:
                requests: { cpu: "2", memory: 2Gi }
                limits: { memory: 2Gi }
              volumeMounts:
                - { name: checkpoints, mountPath: /checkpoints, readOnly: true }
          volumes:
            - name: checkpoints
              persistentVolumeClaim: { claimName: checkpoints, readOnly: true }
---
# Every night: benchmark a scratch volume on the same storage, and fail if it has become slower.
# Remove --init after the first run.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: ckptbench-gate
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            # This lets that user write to the volume. Kubernetes changes the group of its files if needed.
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: gate
              image: registry.example.com/ckptbench:3.0
              command: [sh, -ec]
              args:
                - |
                  ckptbench run --target /scratch --ranks 4 --device cpu -o new.json
                  ckptbench gate new.json --baseline /scratch/history --record --fail-above 50% --init
              resources:
                requests: { cpu: "8", memory: 8Gi }
                limits: { memory: 8Gi }
              volumeMounts:
                - { name: scratch, mountPath: /scratch }
          volumes:
            - name: scratch
              persistentVolumeClaim: { claimName: ckptbench-scratch }
