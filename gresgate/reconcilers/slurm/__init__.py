"""The loops that keep pods and their Slurm jobs in step."""
