"""The loops that keep GpuNodes, and the pods that use their slices, in order."""
