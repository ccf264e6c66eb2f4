"""Runs calls of every kind under NVIDIA's compute-sanitizer. As a script, it makes those calls."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fusion_pass.op.attention import Term
from tests.kernels.cases import random_attention
from tests.kernels.cuda.calls import CAUSAL, blocks, packed, plain, rounded, stepping
from tests.kernels.harness import CUDA_PATHS, BoundOp, assert_matches_reference, forced, has_cuda
from tests.kernels.test_step import assert_step_matches
from tests.support import normal


def calls():
    def padding(keys):
        real = np.arange(keys) < np.array([keys // 3, keys]).reshape(2, 1, 1, 1)
        return Term(bias=np.where(real, 0, -10000).astype(np.float16))

    causal = Term(right=0, from_end=True, fill=-65504.0)
    yield plain(380, 520, 64, padding(520))
    yield plain(250, 333, 64, padding(333), outlier=3000)
    yield plain(130, 1100, 128, causal, padding(1100), outlier=3000)  # its proofs fail
    yield plain(200, 700, 64, Term(slopes=np.float32([1]), right=0, from_end=True, fill=-np.inf))
    yield plain(100, 264, 80, Term(bias=normal(2, 100, 264, dtype=np.float16)))
    yield plain(130, 200, 256)
    yield plain(130, 200, 64, dtype=np.float32, precision="bf16")
    yield plain(70, 101, 43, Term(mask=normal(70, 101) > 0, fill=-1e9), dtype=np.float32)
    yield plain(40, 70, 520)
    yield plain(2, 1001, 128, causal, padding(1001), outlier=3000)
    yield blocks(300, 1700, -10000.0, outlier=3000)
    yield plain(250, 500, 64, causal, outlier=3000, batch=1)
    yield rounded(80, causal)
    yield from map(random_attention, range(5))


def attend(path, threads):
    for attention in calls():
        assert_matches_reference(attention, path, threads, tf32=True)
    for attention in (packed(300, 64, CAUSAL), packed(20, 64)):
        shapes = [attention.query.tensor.shape]
        with forced(path, threads):
            for slots in (attention.slots, 7 * attention.slots - 9):
                BoundOp(replace(attention, slots=slots), shapes).run()
    for fields in ({}, {"new": 3, "cache": np.int8}, {"new": 70}):
        attention = stepping([70, 299, 0], room=300, **fields)
        assert_step_matches(attention, path, threads, shared=True)
        shapes = [(3, fields.get("new", 1), 512), *[attention.past_key.shape] * 2]
        wrong = replace(attention, last=np.int32([300, -(2**31), 2**31 - 1]))
        with forced(path, threads):
            BoundOp(wrong, shapes, shared=True).run()


@pytest.mark.parametrize("path", CUDA_PATHS)
@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_kernels_make_no_stray_access_and_have_no_race(tool, threads, path):
    if not (has_cuda() and shutil.which("compute-sanitizer")):
        pytest.skip("needs onnxruntime-gpu, an NVIDIA GPU and compute-sanitizer")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "8"]
    script = [sys.executable, "-m", "tests.kernels.cuda.test_sanitizer", path, str(threads)]
    done = subprocess.run(
        sanitizer + script, cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    clean = "0 hazards displayed" if tool == "racecheck" else "SUMMARY: 0 errors"
    assert done.returncode == 0 and clean in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]


if __name__ == "__main__":
    attend(sys.argv[1], int(sys.argv[2]))
