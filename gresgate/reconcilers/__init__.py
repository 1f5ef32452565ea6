"""The leader's loops. Each reconciles from the present state, so any of them may be killed at any instant."""
