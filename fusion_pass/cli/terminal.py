"""Output, progress and errors, as the commands show them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer
from rich import progress as bars
from rich.console import Console, RenderableType
from rich.text import Text

from fusion_pass.cli import INTERRUPTED
from fusion_pass.errors import FusionPassError, MismatchError, brief, our_bug
from fusion_pass.progress import Progress, silent
from fusion_pass.report import plain

MISMATCH, BAD_INPUT, NOT_ALL_FUSED, OUR_BUG = 1, 2, 3, 70


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 200)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


def is_standard_output(path: Path) -> bool:
    try:
        return str(path) == "-" or os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False


def say(text: str, style: str = "") -> None:
    show([plain(text, style)])


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield silent
        return
    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("Starting", total=None)

        def update(step: str, done: int, total: int) -> None:
            bar.tasks[0].total = total or None  # `update` cannot go back to an unknown total
            bar.update(task, description=step, completed=done)

        yield update


@contextmanager
def short_errors() -> Iterator[None]:
    """Turns any failure into one line and an exit status."""
    try:
        yield
    except typer.Exit:
        raise
    except FusionPassError as error:
        raise failure(
            str(error), MISMATCH if isinstance(error, MismatchError) else BAD_INPUT
        ) from None
    except OSError as error:  # such as a full disk behind standard output
        raise failure(brief(error), BAD_INPUT) from None
    except MemoryError:
        raise failure("out of memory", BAD_INPUT) from None
    except KeyboardInterrupt:
        raise failure("interrupted", INTERRUPTED) from None
    except Exception as error:
        raise failure(our_bug(error), OUR_BUG) from error


def failure(message: str, status: int) -> typer.Exit:
    Console(stderr=True).print(Text("error: ", "bold red") + plain(message), soft_wrap=True)
    return typer.Exit(status)
