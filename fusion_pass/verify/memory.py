"""Whether a check fits in this machine's memory."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fusion_pass.graph.view import Value
from fusion_pass.verify.samples import Sample

_COPIES = 4  # of the weights or of the largest tensor, that a runtime may hold at once


def total_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's own limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def fits(size: int) -> bool:
    return size * _COPIES <= total_memory()


def largest_tensor(values: Iterable[Value], sample: Sample) -> int:
    """In bytes, as float32."""
    shapes = {value.shape for value in values if value.shape}
    return 4 * max((math.prod(map(sample.size, shape)) for shape in shapes), default=0)
