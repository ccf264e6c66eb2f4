"""Runs calls of every kind under NVIDIA's compute-sanitizer. As a script, it makes those calls."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fusion_pass.op.attention import Attention, Operand, Term
from tests.kernels.cases import random_attention
from tests.kernels.harness import CUDA_PATHS, assert_matches_reference, has_cuda
from tests.support import normal, qkv_feed


def calls():
    def call(queries, keys, size, *terms, dtype=np.float16, outlier=1, **fields):
        feed = qkv_feed(2, 2, 1, queries, keys, size, dtype)
        feed["k"][0, :, -1] *= outlier
        return Attention(*map(Operand, feed.values()), scale=size**-0.5, terms=terms, **fields)

    def padding(keys):
        real = np.arange(keys) < np.array([keys // 3, keys]).reshape(2, 1, 1, 1)
        return Term(bias=np.where(real, 0, -10000).astype(np.float16))

    causal = Term(right=0, from_end=True, fill=-65504.0)
    yield call(380, 520, 64, padding(520))
    yield call(250, 333, 64, padding(333), outlier=3000)
    yield call(130, 1100, 128, causal, padding(1100), outlier=3000)  # its proofs fail
    yield call(200, 700, 64, Term(slopes=np.float32([1]), right=0, from_end=True, fill=-np.inf))
    yield call(100, 264, 80, Term(bias=normal(2, 100, 264, dtype=np.float16)))
    yield call(130, 200, 256)
    yield call(130, 200, 64, dtype=np.float32, precision="bf16")
    yield call(70, 101, 43, Term(mask=normal(70, 101) > 0, fill=-1e9), dtype=np.float32)
    yield call(40, 70, 520)
    yield call(2, 1001, 128, causal, padding(1001), outlier=3000)
    yield from map(random_attention, range(5))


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
    for attention in calls():
        assert_matches_reference(attention, sys.argv[1], int(sys.argv[2]), tf32=True)
