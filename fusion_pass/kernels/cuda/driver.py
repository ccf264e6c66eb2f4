"""Asks NVIDIA's driver, and the kernel library's CUDA side, what they find."""

from __future__ import annotations

import ctypes
from typing import Any

from fusion_pass.errors import MissingRuntimeError
from fusion_pass.kernels.library import library_path

_MAJOR, _MINOR = 75, 76  # cuda.h's numbers for the parts of a compute capability


def driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise MissingRuntimeError("NVIDIA's driver (libcuda.so.1) is not installed") from error


def driver_release() -> str:
    number = _ask("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def gpus() -> list[tuple[str, int]]:
    """Each one's name, and its compute capability: 90 for sm_90."""
    if status := driver().cuInit(0):
        raise MissingRuntimeError(f"NVIDIA's driver finds none (error {status}); check nvidia-smi")
    found = []
    for index in range(_ask("cuDeviceGetCount")):
        device, name = _ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        driver().cuDeviceGetName(name, len(name), device)
        major, minor = (_ask("cuDeviceGetAttribute", part, device) for part in (_MAJOR, _MINOR))
        found.append((name.value.decode(errors="replace"), 10 * major + minor))
    return found


def nvrtc_release() -> str:
    call("FusionPassNvrtcRelease", ctypes.byref(number := ctypes.c_int()))
    return f"{number.value // 100}.{number.value % 100}"


def call(name: str, *arguments: Any) -> None:
    """One of the functions in kernels/cuda/offline.cpp."""
    function = getattr(ctypes.CDLL(library_path()), name)
    function.restype = ctypes.c_char_p
    if error := function(*arguments):
        raise MissingRuntimeError(error.decode(errors="replace"))


def _ask(name: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    if status := getattr(driver(), name)(ctypes.byref(answer), *arguments):
        raise MissingRuntimeError(f"NVIDIA's driver fails in {name}, with error {status}")
    return answer.value
