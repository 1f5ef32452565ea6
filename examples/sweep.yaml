# Twenty trials, seven at a time, each on the smallest slice. A trial reads its number from JOB_COMPLETION_INDEX.
apiVersion: batch/v1
kind: Job
metadata: {name: sweep, namespace: mig}
spec:
  completionMode: Indexed
  completions: 20
  parallelism: 7
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: trainer
          resources:
            limits: {nvidia.com/mig-1g.10gb: 1}
