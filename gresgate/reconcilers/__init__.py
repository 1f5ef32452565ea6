"""The leader's loops. Each reconciles from the present state, so any of them may be killed at any instant.

A reconciler's docstring says what it watches, decides and writes. Its methods come in this order: `run`, the watch
handlers, the reconcile function, what that reads, and the writes.
"""
