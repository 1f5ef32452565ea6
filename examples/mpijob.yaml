# Two workers as one Slurm job. The launcher asks for no GPU, and so needs none.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: allreduce
  namespace: hpc
  annotations: {slurm.gresgate.io/gang: "true"}
spec:
  launcherCreationPolicy: WaitForWorkersReady
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - {name: main, image: trainer, command: [mpirun, train]}
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: main
              image: trainer
              resources:
                limits: {nvidia.com/gpu: 1}
