# Two nodes of Kubeflow Trainer's PyTorch runtime as one Slurm job.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: finetune
  namespace: hpc
  annotations: {slurm.gresgate.io/gang: "true"}
spec:
  runtimeRef: {name: torch-distributed}
  trainer:
    image: trainer
    numNodes: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: 1}
