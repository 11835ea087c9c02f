"""Benchmarks of linear attention."""
