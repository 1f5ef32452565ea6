"""The node agent: carves what its GpuNode allots, and hands slices to the kubelet as a DRA plugin."""
