# Two workers as one Slurm job. The head asks for no GPU, and so needs none.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tune
  namespace: hpc
  annotations: {slurm.gresgate.io/gang: "true"}
spec:
  headGroupSpec:
    template:
      spec:
        containers:
          - {name: head, image: ray}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: ray
              resources:
                limits: {nvidia.com/gpu: 1}
