"""The targets that write IR."""
