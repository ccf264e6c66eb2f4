"""A bundle's variants serve every length, on a machine with no compiler and an empty cache."""

import os
import pickle
import subprocess
import sys

import onnx
import pytest

from fusion_pass.kernels.cuda.driver import gpus
from fusion_pass.verify.samples import Trial
from models import exported, full_sized
from models.encoder import Encoder
from models.generating import genai_decoder
from tests.bundle.support import bundle
from tests.kernels.harness import has_cuda
from tests.support import accepted_feed, assert_close, run

pytestmark = pytest.mark.skipif(not has_cuda(), reason="needs onnxruntime-gpu and an NVIDIA GPU")

SCRIPT = """
import pickle, sys, fusion_pass
results = []
for tf32 in (0, 1):
    session = fusion_pass.ort_session("model.onnx", [("CUDAExecutionProvider", {"use_tf32": tf32})])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    results.append([session.run(None, feed) for feed in pickle.load(open(sys.argv[1], "rb"))])
pickle.dump(results[0], open(sys.argv[1], "wb"))
"""
TRIALS = Trial(1, 1, "none"), Trial(2, 3, "left"), Trial(3, 19, "right"), Trial(2, 40, "left")


def assert_needs_no_compiler(model, trials, tolerance, folder):
    onnx.save(model, folder / "source.onnx")
    manifest = bundle(folder / "source.onnx", folder / "a", f"--cuda-arch={gpus()[0][1]}")
    assert not manifest["cuda"]["ops_not_compiled"]
    moved, exchange = (folder / "a").rename(folder / "b"), folder / "exchange"
    feeds = [accepted_feed(model, trial) for trial in trials]
    exchange.write_bytes(pickle.dumps(feeds))
    variables = {"LIBRARY": "libfusion_pass.so", "NVRTC": "/nowhere", "CACHE": f"{folder}/cache"}
    environment = os.environ | {f"FUSION_PASS_{name}": x for name, x in variables.items()}
    subprocess.run([sys.executable, "-c", SCRIPT, exchange], cwd=moved, env=environment, check=True)
    for feed, got in zip(feeds, pickle.loads(exchange.read_bytes()), strict=True):
        assert_close(got, run(model, feed), tolerance)


@pytest.mark.parametrize("name", exported.names())
def test_an_export(tmp_path, name):
    assert_needs_no_compiler(
        exported.load(name), TRIALS, 2e-2 if "fp16" in name else 1e-4, tmp_path
    )


def test_long_sequences_with_every_tiling(tmp_path):
    model = full_sized.encoder("float16", layers=1, width=128, heads=2)
    trials = [*TRIALS, Trial(66, 384, "right"), Trial(66, 512, "left"), Trial(1, 2000, "none")]
    assert_needs_no_compiler(model, trials, 2e-2, tmp_path)


def test_a_decoder_with_a_cache(tmp_path):
    trials = [Trial(1, 1, "none"), Trial(2, 3, "none"), Trial(1, 100, "none")]
    assert_needs_no_compiler(genai_decoder()[0], trials, 1e-4, tmp_path)


def test_a_packed_model(tmp_path):
    e = Encoder()
    assert_needs_no_compiler(e.net.model(e.net.Gather(e.hidden, 0, axis=1)), TRIALS, 1e-4, tmp_path)
