"""Symbolic sizes, what a graph proves about them, and each op's rule for its outputs."""
