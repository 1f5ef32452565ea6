"""Cloud pools: what an admin allows, what a workload needs, and what to do about the difference."""
