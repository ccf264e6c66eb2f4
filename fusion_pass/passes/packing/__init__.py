"""Leaves the padded tokens out of every op that treats each token by itself."""
