"""Gates Kubernetes pods on Slurm jobs and on MIG slices that are carved on demand."""

import sys

from gresgate.moves import OldNames

sys.meta_path.insert(0, OldNames())
