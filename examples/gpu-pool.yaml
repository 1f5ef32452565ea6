# An admin lets namespace mig have up to 8 GPU nodes: spot if there are any, else on demand.
apiVersion: gresgate.io/v1alpha1
kind: GpuPool
metadata: {name: training}
spec:
  provision:
    provider: GKE
    namespaces: [mig]
    maxNodes: 8
    machines:
      - {type: a3-highgpu-8g, accelerator: nvidia-h100-80gb, gpus: 8, spot: Always}
      - {type: a3-highgpu-8g, accelerator: nvidia-h100-80gb, gpus: 8}
---
# A gang there gets a pool of its own.
apiVersion: batch/v1
kind: Job
metadata: {name: pretrain, namespace: mig}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: trainer
          resources:
            limits: {nvidia.com/gpu: 8}
