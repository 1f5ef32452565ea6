apiVersion: v2
name: gresgate
description: Gates pods on Slurm jobs and on NVIDIA MIG slices carved on demand
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
