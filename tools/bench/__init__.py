"""The benchmark: see `python -m tools.bench --help` and docs/benchmarks.md."""
