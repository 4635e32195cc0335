# One pod with four ranks and no GPU. Set your image (see Dockerfile) and your volume claim, and then run:
#   kubectl apply -f kubernetes-cpu.yaml
#   kubectl logs --follow job/ckptbench-cpu
apiVersion: batch/v1
kind: Job
metadata:
  name: ckptbench-cpu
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
        - name: ckptbench
          image: registry.example.com/ckptbench:3.0
          args: [run, --target=/checkpoints, --ranks=4, --device=cpu, --output=/checkpoints/result.json]
          resources:
            requests: { cpu: "8", memory: 8Gi }
            limits: { memory: 8Gi }
          volumeMounts:
            - { name: checkpoints, mountPath: /checkpoints }
      volumes:
        - name: checkpoints
          persistentVolumeClaim: { claimName: checkpoints }
