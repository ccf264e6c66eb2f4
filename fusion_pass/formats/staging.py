"""Writes a folder that appears whole, and that replaces nothing of a user's."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fusion_pass.errors import SaveError, brief
from fusion_pass.formats.files import uninterrupted, unused_name


@dataclass(frozen=True)
class Kind:
    """A kind of folder that we write, and may replace for as long as nobody has changed it."""

    noun: str
    manifest: str  # a JSON file in it, whose "sha256" lists the others
    unlisted: tuple[str, ...] = ()


@contextmanager
def staging(folder: Path, kind: Kind | None) -> Iterator[Path]:
    """An empty folder, whose files then take the place of those in `folder`.

    With no `kind`, the files in `folder` that have no new namesake stay.
    """
    final = Path(os.path.realpath(folder))
    scratch = unused_name(final / "new" if os.path.isdir(final) else final)  # noqa: PTH112
    try:
        if kind:
            require_replaceable(folder, kind)
        try:
            (new := scratch / "new").mkdir(parents=True)
            yield new
            if kind:
                require_replaceable(folder, kind, scratch.name)
            with uninterrupted():
                _swap(new, final, scratch / "old", whole=kind is not None)
        finally:
            with uninterrupted():
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise SaveError(f"{folder}: cannot write it: {brief(error)}") from error


def checksums(folder: Path) -> dict[str, str]:
    return {name.as_posix(): checksum(folder / name) for name in _files(folder)}


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_replaceable(folder: Path, kind: Kind, scratch: str | None = None) -> None:
    """It may be missing or empty, or be of this kind and as it was written."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise SaveError(f"{folder}: is not a folder")
    try:
        listed = dict(json.loads((folder / kind.manifest).read_bytes())["sha256"])
        own = {kind.manifest, *kind.unlisted}
    except (OSError, ValueError, LookupError, TypeError):
        listed, own = {}, set()
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if name.partition("/")[0] == scratch:
            continue
        is_own = name in own or (bool(own) and path.is_dir() and not path.is_symlink())
        if is_own or (name in listed and path.is_file() and listed[name] == checksum(path)):
            continue
        what = "has been edited" if name in listed else f"is no part of {kind.noun}"
        raise SaveError(f'{folder}: "{name}" in it {what}; choose an empty folder')


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())


def _swap(new: Path, final: Path, old: Path, *, whole: bool) -> None:
    """A folder that exists stays, as it may be a mount point or some shell's working folder."""
    if not final.exists():
        new.rename(final)
        return
    old.mkdir()
    coming = [Path(path.name) for path in new.iterdir()] if whole else _files(new)
    going = [path for path in final.iterdir() if path != old.parent]
    going = going if whole else [final / name for name in coming if os.path.lexists(final / name)]
    moves = [(path, old / str(index)) for index, path in enumerate(going)]
    moves += [(new / name, final / name) for name in coming]
    for done, (source, destination) in enumerate(moves):
        try:
            source.rename(destination)
        except OSError:
            for origin, moved in reversed(moves[:done]):
                moved.rename(origin)
            raise
