"""The lab's Slurm: the real daemons, and a stand-in for slurmrestd."""
