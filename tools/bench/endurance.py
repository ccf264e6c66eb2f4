"""One session, run from 8 threads with ever new shapes: are its outputs right, its memory flat?"""

from __future__ import annotations

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fusion_pass
from fusion_pass.runtime.ort import CUDA, onnxruntime
from fusion_pass.verify.compare import difference
from models.full_sized import decoder
from tools.bench.tables import print_table

_CALLERS, _STAGES, _RUNS = 8, 5, 2000
_BATCH, _LENGTH = 4, 300


def _feed(seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    batch, length = rng.integers(1, [_BATCH + 1, _LENGTH + 1])
    real = np.arange(length) < rng.integers(0, length + 1, (batch, 1))
    real = real[:, ::-1] if seed % 2 else real
    return {"input_ids": rng.integers(0, 1000, real.shape), "attention_mask": real.astype(np.int64)}


def _megabytes(on_cuda: bool) -> list[str]:
    resident = int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    query = "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits"
    on_gpu = [subprocess.getoutput(query)] if on_cuda else []
    return [f"{resident * 1024 / 1e6:.1f}", *on_gpu]


def report(threads: int, on_cuda: bool) -> None:
    model = decoder(np.float32, layers=1, width=64, heads=4, kv_heads=2)
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    # ONNX Runtime would otherwise keep a memory plan for each shape that it has ever seen.
    options.enable_mem_pattern = False
    providers = [(CUDA, {"use_tf32": 0})] if on_cuda else None
    fused = fusion_pass.ort_session(fusion_pass.fuse(model).model, providers, options=options)
    options.enable_cpu_mem_arena = False  # the original's S×S tensors must not hide our growth
    original = fusion_pass.ort_session(model, options=options)
    assert not on_cuda or CUDA in fused.get_providers()

    def error(seed: int) -> float:
        return difference(fused.run(None, _feed(seed)), original.run(None, _feed(seed)))

    with ThreadPoolExecutor(_CALLERS) as pool:

        def stage(index: int) -> list[str]:
            worst = max(pool.map(error, range(index * _RUNS, (index + 1) * _RUNS)))
            assert worst < 1e-4
            return [f"{(index + 1) * _RUNS:,}", f"{worst:.0e}", *_megabytes(on_cuda)]

        headings = ["Runs", "Worst difference", "Resident MB"] + ["GPU MiB"] * on_cuda
        print_table(headings, map(stage, range(_STAGES)))
