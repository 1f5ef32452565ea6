"""The clouds that pools are made in."""
