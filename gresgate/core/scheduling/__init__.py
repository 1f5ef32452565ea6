"""The scheduling cycle. Start at `cycle.plan`; `filter.why_not` says whether a pod may use a node."""
