"""What workload controllers make: which pods exist at once, and which share a pool."""
