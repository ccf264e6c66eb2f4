"""Rewrites that concern more than one site."""
