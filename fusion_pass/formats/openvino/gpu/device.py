"""Asks OpenCL for the limits that OpenVINO does not report."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fusion_pass.errors import OptionError
from fusion_pass.formats.openvino.gpu.tiles import Limits

_CONTEXT_DEVICES = 0x1081
_COMPUTE_UNITS, _WORK_GROUP, _LOCAL_MEMORY, _EXTENSIONS = 0x1002, 0x1004, 0x1023, 0x1030
_SUB_GROUPS = b"cl_intel_subgroups_short", b"cl_intel_required_subgroup_size"
VARIANT = "FUSION_PASS_OPENCL"  # the environment variable
PORTABLE, SUB_GROUPS = "portable", "sub-groups"

MODEST = Limits(local_memory=16 << 10, work_group=64, compute_units=1, registers=128)
# For a GPU that is not at hand. OpenCL promises 32 KB, and Intel's smallest have 24 units.
COMMON = Limits(
    local_memory=32 << 10, work_group=128, compute_units=24, registers=128, sub_groups=True
)


def limits_of(context: int) -> Limits:
    """For the device of a cl_context, with sub-groups if it has them; MODEST, if OpenCL does not
    answer."""
    if not context:
        return MODEST
    try:
        library = ctypes.CDLL("libOpenCL.so.1")
        devices = _ask(library.clGetContextInfo, context, _CONTEXT_DEVICES)
        device = ctypes.c_void_p.from_buffer_copy(devices).value or 0
        memory, items, units, extensions = (
            _ask(library.clGetDeviceInfo, device, name)
            for name in (_LOCAL_MEMORY, _WORK_GROUP, _COMPUTE_UNITS, _EXTENSIONS)
        )
    except OSError:
        return MODEST
    # OpenCL has no query for registers. Intel's GPUs have 128 for each of eight lanes.
    registers = 255 if b"cl_nv_device_attribute_query" in extensions else 128
    numbers = (int.from_bytes(answer, "little") for answer in (memory, items, units))
    has_sub_groups = all(name in extensions for name in _SUB_GROUPS)
    return Limits(next(numbers), next(numbers), next(numbers), registers, has_sub_groups)


def as_chosen(limits: Limits) -> Limits:
    """With sub-groups only if the user asks for them."""
    name = os.environ.get(VARIANT) or PORTABLE
    if name not in (PORTABLE, SUB_GROUPS):
        raise OptionError(f"{VARIANT} must be {PORTABLE} or {SUB_GROUPS}")
    if name == SUB_GROUPS and not limits.sub_groups:
        raise OptionError(f"{VARIANT} is {SUB_GROUPS}, which needs a GPU with Intel's sub-groups")
    return replace(limits, sub_groups=name == SUB_GROUPS)


@contextmanager
def choosing(name: str) -> Iterator[None]:
    """As if the user had, for what is compiled meanwhile."""
    before, os.environ[VARIANT] = os.environ.get(VARIANT, ""), name
    try:
        yield
    finally:
        os.environ[VARIANT] = before


def _ask(query: Any, subject: int, name: int) -> bytes:
    size, handle = ctypes.c_size_t(), ctypes.c_void_p(subject)
    status = query(handle, name, ctypes.c_size_t(0), None, ctypes.byref(size))
    answer = ctypes.create_string_buffer(size.value)
    if status or query(handle, name, size, answer, None):
        raise OSError(f"OpenCL refused the query {name:#x}")
    return answer.raw
