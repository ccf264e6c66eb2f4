"""Tensors that are still to be built, and their way into a model."""
