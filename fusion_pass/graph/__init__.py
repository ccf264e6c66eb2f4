"""A small, read-only view of a model that is the same for every format."""
