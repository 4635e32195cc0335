# Two pods of eight GPUs each. Set your image (see Dockerfile) and your volume claim, and then run:
#   kubectl apply -f kubernetes.yaml
# The result is left on the volume.
apiVersion: v1
kind: Service
metadata:
  name: ckptbench
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: ckptbench
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ckptbench
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: ckptbench
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        # This lets that user write to the volume. Kubernetes changes the group of its files if needed.
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: ckptbench
          image: registry.example.com/ckptbench:3.0
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=ckptbench-0.ckptbench
            - --master-port=29500
            - -m
            - ckptbench
          args: [run, --target=/checkpoints, --workload=llama3-8b, --output=/checkpoints/result.json]
          resources:
            requests: { cpu: "64", memory: 512Gi }
            limits: { nvidia.com/gpu: 8 }
          volumeMounts:
            - { name: checkpoints, mountPath: /checkpoints }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: checkpoints
          persistentVolumeClaim: { claimName: checkpoints }
        # DCP's async-process keeps its snapshot here, and a container's own is only 64 MiB.
        - name: shm
          emptyDir: { medium: Memory }
