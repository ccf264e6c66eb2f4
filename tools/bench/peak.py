"""The machine's f32 multiply-add peak, for the instruction set that our kernel is using."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fusion_pass.kernels.library import instruction_set

_FLAGS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f"], "avx512bf16": ["-mavx512f"]}
_STEPS = 10_000_000  # some 20 ms


class Peak:
    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library, source = Path(folder, "peak.so"), Path(__file__).with_name("fma_peak.cpp")
            flags = [
                "-O2",
                "-ffp-contract=fast",
                "-shared",
                "-fPIC",
                *_FLAGS.get(instruction_set(), []),
            ]
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True
            )
            self._spin = ctypes.CDLL(str(library)).spin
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
