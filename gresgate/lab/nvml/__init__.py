"""A stand-in for NVIDIA's libnvidia-ml.so.1, which the real agent and nvidia-ml-py load unchanged."""
