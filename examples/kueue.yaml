# A Kueue queue with a quota of two slices. Of the Deployment's three pods, the third waits for Kueue.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: carved}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: slices}
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [nvidia.com/mig-1g.10gb]
      flavors:
        - name: carved
          resources: [{name: nvidia.com/mig-1g.10gb, nominalQuota: 2}]
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: slices, namespace: mig}
spec: {clusterQueue: slices}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: queued
  namespace: mig
  labels: {kueue.x-k8s.io/queue-name: slices}
spec:
  replicas: 3
  selector:
    matchLabels: {app: queued}
  template:
    metadata:
      labels: {app: queued}
    spec:
      containers:
        - name: main
          image: server
          resources:
            limits: {nvidia.com/mig-1g.10gb: 1}
