"""How long steps tell a front end where they are."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # the step, how much is done, and of how much (or 0)


def silent(step: str, done: int, total: int) -> None:
    """Shows nothing."""
