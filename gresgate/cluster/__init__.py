"""The cluster as gresgate sees it, and the conditional writes by which it changes it."""
