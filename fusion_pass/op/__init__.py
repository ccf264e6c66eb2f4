"""What our op is, whatever format stores it and whatever computes it. See docs/op.md."""
