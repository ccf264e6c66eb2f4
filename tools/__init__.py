"""Benchmarks and maintenance scripts. Run them from the repository's root, with `python -m`."""
