"""What operators and probes can ask of a replica."""
