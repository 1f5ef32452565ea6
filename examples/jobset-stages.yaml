# Two stages, each a Slurm job of its own. The second is submitted when the first is complete.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: stages
  namespace: hpc
  annotations: {slurm.gresgate.io/gang: "true"}
spec:
  replicatedJobs:
    - name: prepare
      template:
        spec:
          template:
            spec:
              containers:
                - name: main
                  image: tokenizer
                  resources:
                    limits: {nvidia.com/gpu: 1}
    - name: train
      dependsOn: [{name: prepare, status: Complete}]
      template:
        spec:
          completions: 2
          parallelism: 2
          template:
            spec:
              containers:
                - name: main
                  image: trainer
                  resources:
                    limits: {nvidia.com/gpu: 1}
