"""Checks that a fused model gives its source's results: each site, and then the whole."""
