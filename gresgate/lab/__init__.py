"""A cluster on one machine: a real control plane, real or simulated Slurm, and played GPU nodes."""
