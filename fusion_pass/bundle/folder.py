"""A bundle's folder, which appears whole and replaces nothing of a user's, and its manifest."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fusion_pass.errors import SaveError, brief
from fusion_pass.formats.files import uninterrupted, unused_name
from fusion_pass.releases import own_release

FORMAT = 1
MANIFEST, CHECKSUMS = "manifest.json", "SHA256SUMS"
_TEMPLATES = Path(__file__).with_name("templates")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files then take the place of those in `folder`."""
    final = Path(os.path.realpath(folder))
    scratch = unused_name(final / "bundle" if os.path.isdir(final) else final)  # noqa: PTH112
    try:
        _require_replaceable(folder)
        (new := scratch / "new").mkdir(parents=True)
        try:
            yield new
            _require_replaceable(folder, scratch.name)
            with uninterrupted():
                _swap(new, final, scratch / "old")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise SaveError(f"{folder}: cannot write it: {brief(error)}") from error


def copy_program(runtime: str, folder: Path, *others: str) -> None:
    """The C++ program for a runtime, with its CMake file and these other files of its."""
    for name in ("CMakeLists.txt", "README.md", "run.cpp", *others):
        shutil.copyfile(_TEMPLATES / runtime / name, folder / name)
    shutil.copyfile(_TEMPLATES / "tensor_files.h", folder / "tensor_files.h")


def write_manifest(folder: Path, facts: Mapping[str, Any]) -> None:
    files = _checksums(folder)
    manifest = {"format": FORMAT, "fusion_pass": own_release(), **facts, "sha256": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
    files |= {MANIFEST: _checksum(folder / MANIFEST)}
    (folder / CHECKSUMS).write_text("".join(f"{x}  {name}\n" for name, x in files.items()), "utf-8")


def _checksums(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if not path.is_dir())
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in paths}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require_replaceable(folder: Path, scratch: str | None = None) -> None:
    """It may be missing or empty, or hold a bundle that is as it was written."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise SaveError(f"{folder}: is not a folder")
    try:
        listed = dict(json.loads((folder / MANIFEST).read_bytes())["sha256"])
        own = {MANIFEST, CHECKSUMS}
    except (OSError, ValueError, LookupError, TypeError):
        listed, own = {}, set()
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if name.partition("/")[0] == scratch:
            continue
        is_own = name in own or any(other.startswith(f"{name}/") for other in listed)
        if is_own or (name in listed and path.is_file() and listed[name] == _checksum(path)):
            continue
        what = "has been edited" if name in listed else "is no part of a bundle"
        raise SaveError(f'{folder}: "{name}" in it {what}; choose an empty folder')


def _swap(new: Path, final: Path, old: Path) -> None:
    """A folder that exists stays, as it may be a mount point or some shell's working folder."""
    if not final.exists():
        new.rename(final)
        return
    old.mkdir()
    moves = [(path, old / path.name) for path in final.iterdir() if path != old.parent]
    moves += [(path, final / path.name) for path in new.iterdir()]
    for done, (source, destination) in enumerate(moves):
        try:
            source.rename(destination)
        except OSError:
            for origin, moved in reversed(moves[:done]):
                moved.rename(origin)
            raise
