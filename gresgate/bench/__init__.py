"""Benchmarks. Each compares its contenders within one run."""
