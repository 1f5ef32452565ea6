"""The error that the lab raises."""


class LabError(Exception):
    """Something in the lab did not start, or did not happen. The message says what, and where to look."""
