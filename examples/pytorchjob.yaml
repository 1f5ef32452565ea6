# A master and a worker as one two-node Slurm job.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: ddp
  namespace: hpc
  annotations: {slurm.gresgate.io/gang: "true"}
spec:
  pytorchReplicaSpecs:
    Master: &role
      replicas: 1
      template:
        spec:
          containers:
            - name: pytorch
              image: trainer
              resources:
                limits: {nvidia.com/gpu: 1}
    Worker: *role
