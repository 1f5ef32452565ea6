# A model that is served by three pods, which have one rack of Slurm's nodes to themselves.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serve
  namespace: hpc
  annotations: {leaderworkerset.sigs.k8s.io/exclusive-topology: example.com/rack}
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 3
    workerTemplate:
      spec:
        containers:
          - name: main
            image: server
            resources:
              limits: {nvidia.com/gpu: 1}
