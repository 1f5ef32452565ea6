"""Kubernetes objects, cut down to what decisions need."""
