"""The layout algebra: where the batch, heads, rows and features lie in a tensor."""
