"""Reads an ov.Model into the neutral view."""
