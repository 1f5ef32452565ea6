"""Gates Kubernetes pods on Slurm jobs and on MIG slices that are carved on demand."""
