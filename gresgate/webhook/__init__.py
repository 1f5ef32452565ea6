"""The mutating admission webhook. It does no I/O, so every replica can answer at once."""
