# An admin lets each GPU of these nodes serve sbatch jobs, whole-GPU pods or slices, as they come.
apiVersion: gresgate.io/v1alpha1
kind: GpuPool
metadata: {name: h100}
spec:
  nodeSelector:
    matchLabels: {example.com/role: shared}
  mig: OnDemand
  gpuOrder: DeviceFile  # gres.conf has File=/dev/nvidia[0-7]
