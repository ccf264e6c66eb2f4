"""What the readers and writers of every format need from the file system."""

from __future__ import annotations

import os
import secrets
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fusion_pass.errors import ModelError, SaveError, brief


def require_weights(subject: str, path: Path, size: int) -> None:
    """That the file is there, with at least this many bytes. `subject` starts the message."""
    if not path.is_file():
        raise ModelError(f"{subject} is missing")
    try:
        with path.open("rb") as file:
            if file.read(20) == b"version https://git-":
                raise ModelError(f"{subject} is a Git LFS pointer; run `git lfs pull`")
    except OSError as error:
        raise ModelError(f"{subject} cannot be read: {brief(error)}") from error
    if path.stat().st_size < size:
        raise ModelError(f"{subject} is truncated")


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    temporary = unused_name(path)
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            with path.open("wb") as device:  # such as /dev/null, which must not be replaced
                yield device
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            temporary.chmod(path.stat().st_mode & 0o777)
        temporary.replace(path)
    except OSError as error:
        raise SaveError(f"{path}: cannot write it: {brief(error)}") from error
    finally:
        discard(temporary)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C, SIGTERM and SIGHUP back until the end. Only the main thread ever sees them."""
    held: list[int] = []
    try:
        before = {
            number: signal.signal(number, lambda caught, _: held.append(caught))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        }
    except ValueError:
        before = {}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)


def unused_name(path: Path, *, hidden: bool = True) -> Path:
    stem, token = path.name[:48], secrets.token_hex(4)
    return path.parent / (f".{stem}.{token}.tmp" if hidden else f"{stem}.{token}")


def discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def version(path: Path) -> tuple[int, ...] | None:
    """Numbers that change when the file is replaced or written to. The first is its inode."""
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def refuse_changed(weights: Iterable[Path]) -> None:
    for path in weights:
        raise ModelError(f"{path}: the weights have changed since the model was fused")
