"""Builds the C++ extension for the OpenVINO that is installed, and keeps it on disk."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from fusion_pass.errors import MissingRuntimeError, brief
from fusion_pass.formats.openvino.package import ov, release
from fusion_pass.formats.staging import checksum
from fusion_pass.kernels.library import library_path

_FOLDER = Path(__file__).parents[3] / "kernels" / "openvino"
SOURCES = _FOLDER / "cpu_op.cpp", _FOLDER / "calls.h"


def extension_path() -> Path:
    """Raises MissingRuntimeError, with what to do, if it cannot be built."""
    return _built(library_path(), _cache_folder(), os.environ.get("CXX") or "c++")


def _cache_folder() -> Path:
    """As for the CUDA kernel's variants."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("FUSION_PASS_CACHE") or Path(caches, "fusion-pass"))


def _built(library: str, folder: Path, compiler: str) -> Path:
    home = Path(ov.__file__).parent
    facts = [str(x).encode() for x in (ov.get_version(), home, library)]
    digest = hashlib.sha256(b"\0".join([*facts, *map(Path.read_bytes, SOURCES)])).hexdigest()
    folder, stem = folder.absolute(), f"openvino-{release()}-{digest[:16]}"

    def name_of(file: Path) -> str:
        """With the file's checksum, since loading one that was cut short ends the process."""
        return f"{stem}-{checksum(file)[:16]}.so"

    try:
        for path in folder.glob(f"{stem}-*.so"):
            if path.name == name_of(path):
                return path
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=folder) as scratch:
            _compile(compiler, home, library, new := Path(scratch, f"{stem}.so"))
            return new.replace(folder / name_of(new))
    except OSError as error:
        raise MissingRuntimeError(
            f"{folder}: cannot keep the extension for OpenVINO there: {brief(error)}; "
            "set FUSION_PASS_CACHE to another folder"
        ) from error


def _compile(compiler: str, home: Path, library: str, output: Path) -> None:
    needs = f"our op's extension for OpenVINO {release()} is built on first use, and needs"
    linked = [*home.glob("libs/libopenvino.so*"), *home.glob("libs/libtbb.so*")]
    if not linked or not (home / "include").is_dir():
        raise MissingRuntimeError(
            f"{needs} the headers that `pip install openvino` brings on Linux"
        )
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-s"]
    flags += ["-DIMPLEMENT_OPENVINO_EXTENSION_API", "-DOV_THREAD=OV_THREAD_TBB", "-Wl,-z,defs"]
    flags += ["-Xlinker", "-rpath", "-Xlinker", str(home / "libs"), f"-I{home / 'include'}"]
    flags += map(str, (SOURCES[0], *linked, library, "-o", output))
    try:
        command = [*shlex.split(compiler), *flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise MissingRuntimeError(
            f'{needs} a C++17 compiler, but "{compiler}" does not start; install g++, or set CXX'
        ) from error
    if done.returncode:
        raise MissingRuntimeError(f"{needs} a C++17 compiler; {compiler} says: {done.stderr[:800]}")
