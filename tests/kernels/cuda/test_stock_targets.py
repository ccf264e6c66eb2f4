"""The targets `onnx` and `ort`, on the CUDA provider's own kernels."""

import numpy as np
import pytest

import fusion_pass
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.formats.onnx.verify.variants import widened
from fusion_pass.verify.samples import Trial
from models import exported, full_sized
from tests.kernels.harness import has_cuda
from tests.support import accepted_feed, assert_close, run

pytestmark = [
    pytest.mark.skipif(not has_cuda(), reason="needs onnxruntime-gpu and an NVIDIA GPU"),
    pytest.mark.parametrize("target", ["onnx", "ort"]),
]


def on_gpu(model, feed):
    return list(Runner(model, optimize=True, threads=1, cuda={"use_tf32": 0})(feed).values())


@pytest.mark.parametrize("name", exported.names())
def test_an_export_agrees(target, name):
    model = exported.load(name)
    fused = fusion_pass.fuse(model, target, verify=False).model
    for length in (19, 32):  # the provider's fused kernels need aligned masks
        feed = accepted_feed(model, Trial(3, length, "left"))
        assert_close(on_gpu(fused, feed), run(model, feed), 2e-2 if "fp16" in name else 1e-4)


@pytest.mark.parametrize("loose", [False, True])
@pytest.mark.parametrize("length", [333, 512])
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_whole_tiles_of_left_padding_give_no_nan(target, loose, length, kv_heads, dtype):
    model = full_sized.decoder(dtype, layers=2, width=256, heads=4, kv_heads=kv_heads)
    fused = fusion_pass.fuse(model, target, "fp16", verify=False, unspecified_padding=loose).model
    feed = accepted_feed(model, Trial(3, length, "left"))
    (got,), (want,) = on_gpu(fused, feed), run(widened(model), feed)
    assert np.isfinite(got).all()
    rows = feed["attention_mask"].astype(bool) | (not loose)
    assert_close([got[rows]], [want[rows].astype(dtype)], 2e-2 if dtype == np.float16 else 1e-4)
