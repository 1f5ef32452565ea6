"""A stand-in for GKE."""
