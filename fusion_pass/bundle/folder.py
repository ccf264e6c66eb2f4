"""The files that every bundle has: the C++ program and the manifest, and often the library."""

from __future__ import annotations

import json
import platform
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusion_pass.formats.staging import Kind, checksum, checksums
from fusion_pass.kernels.library import library_path
from fusion_pass.releases import own_release

FORMAT = 1
MANIFEST, CHECKSUMS, LIBRARY = "manifest.json", "SHA256SUMS", "libfusion_pass.so"
BUNDLE = Kind("a bundle", MANIFEST, (CHECKSUMS,))
_TEMPLATES = Path(__file__).with_name("templates")


def copy_program(runtime: str, folder: Path, *others: str) -> None:
    """The C++ program for a runtime, with its CMake file and these other files of its."""
    for name in ("CMakeLists.txt", "README.md", "run.cpp", *others):
        shutil.copyfile(_TEMPLATES / runtime / name, folder / name)
    shutil.copyfile(_TEMPLATES / "tensor_files.h", folder / "tensor_files.h")


def copy_library(folder: Path) -> dict[str, str]:
    """Returns its part of the manifest."""
    shutil.copy(library_path(), folder / LIBRARY)
    system = f"{platform.system()} {platform.machine()} {' '.join(platform.libc_ver())}"
    return {"file": LIBRARY, "platform": system.strip()}


def write_manifest(folder: Path, facts: Mapping[str, Any]) -> None:
    files = checksums(folder)
    manifest = {"format": FORMAT, "fusion_pass": own_release(), **facts, "sha256": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
    files |= {MANIFEST: checksum(folder / MANIFEST)}
    (folder / CHECKSUMS).write_text("".join(f"{x}  {name}\n" for name, x in files.items()), "utf-8")
