"""Finds the compiled kernel library, and asks it about this CPU."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

from fusion_pass.errors import MissingRuntimeError


def library_path() -> str:
    """The kernel library, for `SessionOptions.register_custom_ops_library`.

    The environment variable FUSION_PASS_LIBRARY names another build to use instead.
    """
    if chosen := os.environ.get("FUSION_PASS_LIBRARY"):
        candidates = [Path(chosen)]
    else:
        # From inside a checkout, the sources may shadow the installed package that has the library.
        folders = [
            *map(Path, sys.modules["fusion_pass"].__path__),
            *(Path(p, "fusion_pass") for p in sys.path),
        ]
        candidates = [Path(folder, "kernels", "libfusion_pass.so") for folder in folders]
    for path in candidates:
        if path.is_file():
            return str(path.resolve())
    raise MissingRuntimeError(f"the kernel library {candidates[0]} is missing; reinstall with pip")


def instruction_sets() -> list[str]:
    """Those of the library's builds that this CPU can run, the fastest first."""
    query = ctypes.CDLL(library_path()).FusionPassInstructionSets
    query.restype = ctypes.c_char_p
    names: bytes = query()
    return names.decode().split()


def instruction_set() -> str:
    """The build that a new session will use."""
    return os.environ.get("FUSION_PASS_ISA") or instruction_sets()[0]


def has_bf16_products() -> bool:
    return instruction_set() in ("avx512bf16", "emulated512")
