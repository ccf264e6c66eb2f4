"""Writes matched sites into a model, one module for each target."""
