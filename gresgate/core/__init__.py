"""Every decision, as pure functions and plain data: no I/O and no clock."""
