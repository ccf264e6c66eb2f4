"""One attention with hooks, small inputs to build masks from, and feeds with awkward rows."""

import numpy as np

import fusion_pass
from models.net import Net
from tests.support import assert_close, qkv_feed, run

LENGTH = 23


class Form:
    """`i` and `j` are the positions, and `rows` and `columns` turn [batch, length] either way."""

    def __init__(self, opset=18):
        self.net = net = Net(opset)
        self.q, self.k, self.v = (net.input(x, ["batch", 4, "length", 8]) for x in "qkv")
        self.valid = net.input("valid", ["batch", "length"], bool)
        self.ids = net.input("ids", ["batch", "length"], np.int64)
        self.prefix = net.input("prefix", ["batch", 1, 1, 1], np.int64)
        self.j = net.arange(self.k, 2)
        self.i = net.unsqueeze(net.arange(self.q, 2), 1)

    def __getattr__(self, op):
        return getattr(self.net, op)

    def rows(self, x):
        return self.unsqueeze(x, 1, 3)

    def columns(self, x):
        return self.unsqueeze(x, 1, 2)

    def scores(self):
        return self.Mul(self.MatMul(self.q, self.Transpose(self.k, perm=[0, 1, 3, 2])), 0.3)

    def causal(self):
        return self.Not(self.Less(self.i, self.j))

    def keys(self):
        return self.columns(self.valid)

    def both(self):
        return self.And(self.rows(self.valid), self.keys())

    def with_weights(self, weights):
        return self.model(self.MatMul(weights, self.v))


def feed(valid):
    valid = np.array(valid)
    batch, length = valid.shape
    ids = np.random.default_rng(0).integers(0, 2, valid.shape).cumsum(axis=1) // 3 * valid
    own = qkv_feed(batch=batch, queries=length, keys=length)
    return own | {"valid": valid, "ids": ids, "prefix": np.arange(batch).reshape(-1, 1, 1, 1) * 5}


_PLACE = np.arange(LENGTH)
FEEDS = [
    feed([_PLACE < 15, _PLACE > 8, _PLACE < 0, _PLACE % 3 > 0]),
    feed([np.arange(150) < 140]),
    feed([[True]]),
]


def assert_right_or_refused(model, tolerance=2e-5):
    """For the targets that have no labels and no tables."""
    for target in ("onnx", "ort", "openvino"):
        result = fusion_pass.fuse(model, target, verify=False)
        assert all(site.fused or "bug" not in site.reason for site in result.report.sites)
        if not result.report.fused:
            continue
        if target == "openvino":
            compiled = in_openvino(result.model)
        for own in FEEDS[:2]:
            got = compiled(own).to_tuple() if target == "openvino" else run(result.model, own)
            assert_close(got, run(model, own), tolerance)


def in_openvino(model):
    return fusion_pass.compile_openvino(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
