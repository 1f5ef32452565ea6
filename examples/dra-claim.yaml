# A GPU that is asked for through DRA. The pod gets a Slurm job for it, as if it had asked for nvidia.com/gpu.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: one-gpu, namespace: hpc}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata: {name: claimant, namespace: hpc}
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: one-gpu}
  containers:
    - name: main
      image: trainer
      resources:
        claims: [{name: gpu}]
