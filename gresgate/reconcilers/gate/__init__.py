"""The gate: pods wait here, where they cost the scheduler nothing, until there is a node for them."""

from gresgate.reconcilers.gate.gate import Gate

__all__ = ["Gate"]
