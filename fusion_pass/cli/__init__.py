"""The `fusion-pass` command."""

from fusion_pass.cli.commands import app, main

__all__ = ["app", "main"]
