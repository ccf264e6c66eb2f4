"""Reads other people's fused attention ops."""
