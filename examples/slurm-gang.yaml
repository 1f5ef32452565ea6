# Two pods as one two-node Slurm job. Both start, or neither.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  namespace: hpc
  annotations:
    slurm.gresgate.io/gang: "true"
    slurm.gresgate.io/timelimit: "4:00:00"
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
            limits: {nvidia.com/gpu: 1}
