# A two-host TPU slice, in a node pool that is made for it and deleted after it.
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: tpu}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 2x4
      containers:
        - name: main
          image: trainer
          resources:
            limits: {google.com/tpu: 4}
