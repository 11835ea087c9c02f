"""Stretto's benchmarks. Run `python -m bench`; docs/performance.md gives the method and the figures."""
