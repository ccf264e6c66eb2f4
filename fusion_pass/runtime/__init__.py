"""Ready-made sessions for fused models."""
