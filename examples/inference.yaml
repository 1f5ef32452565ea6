# An inference service. Each replica gets a slice of its own, and may be moved to make room for a larger one.
apiVersion: v1
kind: Service
metadata: {name: inference, namespace: mig}
spec:
  selector: {app: inference}
  ports: [{port: 8000}]
---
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
      annotations: {mig.gresgate.io/movable: "true"}
    spec:
      containers:
        - name: main
          image: server
          resources:
            limits: {nvidia.com/mig-2g.20gb: 1}
