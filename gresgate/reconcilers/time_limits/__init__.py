"""What happens to a bound pod as it nears the time limit of its Slurm job or its pool."""
