"""Sources that round Q, K, V, the scores or the probabilities, under the mode `int8`."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import fusion_pass
from fusion_pass.verify.compare import difference
from models.net import Net
from tests.support import op_counts, qkv, qkv_feed, run

FEED = qkv_feed(queries=70, keys=70, size=32)


def rounded(net, x, step):
    return net.DequantizeLinear(net.QuantizeLinear(x, step, np.int8(0)), step, np.int8(0))


def source(**hooks):
    net = Net()
    hooks = {name: lambda x, hook=hook: hook(net, x) for name, hook in hooks.items()}
    return net.model(net.attention(*qkv(net, size=32), **hooks))


class OneFeed(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter([FEED])

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize("kind", ["int8", "uint8", "dynamic"])
def test_what_onnx_runtimes_quantiser_writes_fuses_under_int8_alone(tmp_path, kind):
    model, paths = source(scores=lambda net, s: net.Mul(s, 0.18)), [tmp_path / x for x in "ab"]
    onnx.save(model, paths[0])
    if kind == "dynamic":
        quantization.quantize_dynamic(*paths, extra_options={"MatMulConstBOnly": False})
    else:
        own = quantization.QuantType.QInt8 if kind == "int8" else quantization.QuantType.QUInt8
        quantization.quantize_static(*paths, OneFeed(), activation_type=own, weight_type=own)
    assert "int8" in fusion_pass.fuse(paths[1]).report.sites[0].reason
    result = fusion_pass.fuse(paths[1], softmax_precision="int8", inputs=FEED)
    assert result.report.fused and "rounds its scores" in result.report.sites[0].notes[0]
    assert any("from the source itself" in note for note in result.report.notes)
    truth, own = run(model, FEED), run(onnx.load(paths[1]), FEED)
    assert difference(run(result.model, FEED), truth) < 1.1 * difference(own, truth)


def test_the_op_gets_the_sources_integers():
    net = Net()
    model = net.model(net.attention(*(rounded(net, x, 0.04) for x in qkv(net, size=32))))
    fused = fusion_pass.fuse(model, softmax_precision="int8").model
    (op,) = (node for node in fused.graph.node if node.op_type == "SDPA")
    assert onnx.helper.get_node_attr_value(op, "scale") == pytest.approx(0.04**2)
    assert op_counts(fused)["DequantizeLinear"] == 3
    assert difference(run(fused, FEED), run(model, FEED)) < 5e-3


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda net, s: rounded(net, s, 40.0), "its scores are quantised"),
        (lambda net, s: net.Tanh(net.Add(rounded(net, s, 0.1), 1.0)), "caps the scores"),
    ],
)
def test_a_site_that_is_left_alone_keeps_its_rounding(hook, reason):
    net = Net()
    q, k, v = qkv(net, size=32)
    model = net.model(net.attention(q, k, v, lambda s: hook(net, s)), net.attention(q, k, v))
    result = fusion_pass.fuse(model, softmax_precision="int8")
    assert reason in result.report.sites[0].reason and result.report.fused == 1
    np.testing.assert_array_equal(run(result.model, FEED)[0], run(model, FEED)[0])
