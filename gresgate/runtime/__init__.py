"""Work queues, supervision and the lease. Nothing here knows of GPUs."""
