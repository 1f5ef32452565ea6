# A notebook with one MIG slice.
apiVersion: v1
kind: Pod
metadata: {name: notebook, namespace: mig}
spec:
  containers:
    - name: main
      image: notebook
      resources:
        limits: {nvidia.com/mig-1g.10gb: 1}
