"""One session, run from 8 threads with ever new shapes: are its outputs right, its memory flat?"""

from __future__ import annotations

import os
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx

import fusion_pass
from fusion_pass.formats.onnx.sessions import CUDA, Runner, onnxruntime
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


def _model() -> onnx.ModelProto:
    return decoder(np.float32, layers=1, width=64, heads=4, kv_heads=2)


@cache
def _original() -> Runner:
    return Runner(_model(), threads=1, library=False)


def _error(seed: int, outputs: list[np.ndarray]) -> float:
    """This runs in another process, so that the original's memory does not count."""
    return difference(outputs, list(_original()(_feed(seed)).values()))


def report(threads: int, on_cuda: bool) -> None:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    providers = [(CUDA, {"use_tf32": 0})] if on_cuda else None
    session = fusion_pass.ort_session(fusion_pass.fuse(_model()).model, providers, options=options)
    assert not on_cuda or CUDA in session.get_providers()
    judges = ProcessPoolExecutor(min(_CALLERS, os.cpu_count() or 1), get_context("spawn"))

    def error(seed: int) -> float:
        return judges.submit(_error, seed, session.run(None, _feed(seed))).result()

    with judges, ThreadPoolExecutor(_CALLERS) as callers:

        def stage(index: int) -> list[str]:
            worst = max(callers.map(error, range(index * _RUNS, (index + 1) * _RUNS)))
            assert worst < 1e-4
            return [f"{(index + 1) * _RUNS:,}", f"{worst:.0e}", *_megabytes(on_cuda)]

        headings = ["Runs", "Worst difference", "Resident MB"] + ["GPU MiB"] * on_cuda
        print_table(headings, map(stage, range(_STAGES)))
