# Each replica gets a slice of its own.
apiVersion: apps/v1
kind: Deployment
metadata: {name: inference, namespace: mig}
spec:
  replicas: 3
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      containers:
        - name: main
          image: server
          resources:
            limits: {nvidia.com/mig-2g.20gb: 1}
