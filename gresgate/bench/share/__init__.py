"""What sharing nodes GPU by GPU is worth: a trace of requests is replayed under three sets of rules."""
