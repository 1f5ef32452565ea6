"""What the lab plays because it cannot run it: GPUs, and the kubelets of many nodes."""
