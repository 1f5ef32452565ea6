"""The scheduler extender: filter picks a node, bind makes the choice durable, preempt only vetoes."""
