"""The machine's peaks of f32 multiply-adds and of reading, in our kernel's instruction set."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from fusion_pass.kernels.library import instruction_set
from tools.bench.turns import SETTLE

_FLAGS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f"], "avx512bf16": ["-mavx512f"]}
_STEPS = 10_000_000  # some 20 ms
_FLOATS = 64 << 20  # far more than the caches hold


def _compiled() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_name("peak.cpp")
        flags = [
            "-O2",
            "-ffp-contract=fast",
            "-shared",
            "-fPIC",
            *_FLAGS.get(instruction_set(), []),
        ]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


class Peak:
    def __init__(self, threads: int) -> None:
        self._spin = _compiled().spin
        self._spin.restype = ctypes.c_double
        self._spin.argtypes = [ctypes.c_long, ctypes.c_float, ctypes.POINTER(ctypes.c_float)]
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)

    def measure(self) -> float:
        """In FLOP/s: the sum of each thread's own rate, with all of them running."""
        return sum(self._pool.map(self._rate, range(self._threads)))

    def _rate(self, _: int) -> float:
        start = time.perf_counter()
        flops: float = self._spin(_STEPS, 0.5, ctypes.c_float())
        return flops / (time.perf_counter() - start)


class Bandwidth:
    def __init__(self, threads: int) -> None:
        self._scan = _compiled().scan
        self._scan.argtypes = [
            ctypes.c_void_p,
            ctypes.c_long,
            ctypes.c_long,
            ctypes.POINTER(ctypes.c_float),
        ]
        self._buffers = [np.ones(_FLOATS, np.float32) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(threads)

    def measure(self) -> float:
        """In bytes a second, from memory, with the best number of streams for each thread."""
        time.sleep(SETTLE)
        return max(sum(self._pool.map(partial(self._rate, n), self._buffers)) for n in (1, 2, 4, 8))

    def _rate(self, streams: int, data: np.ndarray) -> float:
        start = time.perf_counter()
        self._scan(data.ctypes.data, data.size, streams, ctypes.c_float())
        return data.nbytes / (time.perf_counter() - start)
