"""The three kernels, and what Python asks of their compiled library."""
