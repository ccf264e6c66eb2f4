"""A small, format-neutral view of a model, and the adapters that read and edit real ones."""
