"""Finds the compiled kernel library, and asks it about this CPU."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import get_args

from fusion_pass.errors import MissingRuntimeError
from fusion_pass.op.attention import Precision

# The CPU kernel's loops for its two products, in its own order, with what each multiplies.
LOOPS = {
    "floats": "float32",
    "pairs": "bfloat16",
    "words": "16-bit integers",
    "bytes": "8-bit integers with VNNI",
}
_Timings = ctypes.c_double * len(LOOPS)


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


def loop_timings() -> dict[str, float]:
    """The seconds that a new session finds for each loop that can do the products here."""
    seconds = _Timings()
    query = ctypes.CDLL(library_path()).FusionPassLoopTimings
    query.restype = ctypes.c_char_p
    if problem := query(seconds):
        raise MissingRuntimeError(os.fsdecode(problem))
    return {name: time for name, time in zip(LOOPS, seconds, strict=True) if time}


def loop_for(mode: str, timings: Mapping[str, float] | None = None) -> str:
    """The fastest within a mode's bound: on this CPU, or by these timings."""
    timings = timings or loop_timings()
    seconds = _Timings(*(timings.get(name, 0) for name in LOOPS))
    fastest = ctypes.CDLL(library_path()).FusionPassFastestLoop
    return [*LOOPS][int(fastest(get_args(Precision).index(mode), seconds))]


def faster_modes() -> list[str]:
    """Those that differ from fp32 and from each other on this CPU. fp16 is the same as fast."""
    firsts: dict[str, str] = {}
    for mode in ("fast", "bf16", "int8"):
        firsts.setdefault(loop_for(mode), mode)
    return [*firsts.values()]


def notes_on_loops(modes: Collection[str | None]) -> list[str]:
    """For the report, where this CPU multiplies in another way than a mode's name says."""
    notes = []
    with suppress(MissingRuntimeError):
        for mode, own in (("bf16", "pairs"), ("int8", "bytes")):
            if mode in modes and (loop := loop_for(mode)) != own:
                notes.append(
                    f"on this CPU, {mode} multiplies in {LOOPS[loop]}, as nothing else within its "
                    "bound is clearly faster"
                )
    return notes
