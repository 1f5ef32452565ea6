# A whole GPU and a slice, which can run on one node beside sbatch jobs. Nothing in them is about sharing.
apiVersion: v1
kind: Pod
metadata: {name: train, namespace: shared}
spec:
  containers:
    - name: main
      image: trainer
      resources:
        limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  namespace: shared
  annotations: {slurm.gresgate.io/timelimit: "4:00:00"}
spec:
  containers:
    - name: main
      image: notebook
      resources:
        limits: {nvidia.com/mig-1g.10gb: 1}
