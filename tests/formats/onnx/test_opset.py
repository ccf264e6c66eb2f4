"""Raising a model's opset, which the target `onnx` needs."""

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.formats.onnx.convert import to_ir, to_proto
from fusion_pass.formats.onnx.targets.opset import _STEPS, OPSET, raise_opset, why_not_raise
from models.net import Net
from tests.support import assert_close, normal, qkv, run

EMPTY = np.zeros(0, np.float32)
CONVERTIBLE = {
    "softmax over several axes": (11, lambda n, x: n.Softmax(x, axis=2)),
    "softmax by default": (9, lambda n, x: n.LogSoftmax(x)),
    "hardmax": (12, lambda n, x: n.Hardmax(x, axis=-1)),
    "mean": (17, lambda n, x: n.ReduceMean(x, axes=[1, -1], keepdims=0)),
    "mean of all": (13, lambda n, x: n.ReduceMean(x)),
    "sum": (11, lambda n, x: n.Squeeze(n.ReduceSum(x, axes=[2]), axes=[2])),
    "unsqueeze": (9, lambda n, x: n.Unsqueeze(x, axes=[0, 3])),
    "even split": (17, lambda n, x: n.Split(x, axis=1, outputs=2)[1]),
    "uneven split": (11, lambda n, x: n.Split(x, axis=1, split=[1, 3], outputs=2)[1]),
    "slice": (9, lambda n, x: n.Slice(x, starts=[1], ends=[2**62], axes=[2])),
    "slice of the first axes": (9, lambda n, x: n.Slice(x, starts=[0, 1], ends=[1, -1])),
    "clip": (10, lambda n, x: n.Clip(x, max=0.2)),
    "pad": (10, lambda n, x: n.Pad(x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5)),
    "top k": (9, lambda n, x: n.TopK(x, k=2, outputs=2)[0]),
    "dropout": (9, lambda n, x: n.Dropout(x, ratio=0.4)),
    "resize": (11, lambda n, x: n.Resize(x, EMPTY, EMPTY, [2, 4, 9, 9], mode="linear")),
    "grid sample": (16, lambda n, x: n.GridSample(x, normal(2, 3, 3, 2), mode="bicubic")),
    "dft": (17, lambda n, x: n.DFT(n.unsqueeze(x, 4))),
    "batch norm": (9, lambda n, x: n.BatchNormalization(x, *[np.float32([1, 2, 3, 4])] * 4)),
}
INCONVERTIBLE = {
    "GroupNormalization": (18, lambda n, x: n.GroupNormalization(x, [1.0], [0.0], num_groups=1)),
    "Affine": (9, lambda n, x: n.Affine(x, alpha=2.0, beta=1.0)),
    "Dropout": (11, lambda n, x: n.cast(n.Dropout(x, outputs=2)[1])),
    "QuantizeLinear": (17, lambda n, x: n.QuantizeLinear(x, 0.1, np.int8(0))),
    "MaxPool": (17, lambda n, x: n.MaxPool(x, kernel_shape=[2, 2], ceil_mode=1)),
    "RandomUniformLike": (17, lambda n, x: n.RandomUniformLike(x)),
    "Resize": (10, lambda n, x: n.Resize(x, [1.0, 1.0, 1.5, 1.5])),
    "Upsample": (9, lambda n, x: n.Upsample(x, [1.0, 1.0, 2.0, 2.0])),
}


@pytest.mark.parametrize("case", CONVERTIBLE)
def test_a_converted_node_gives_the_same_result(case):
    opset, build = CONVERTIBLE[case]
    net = Net(opset)
    source = net.model(build(net, net.input("x", [2, 4, 5, 6])))
    model = to_ir(source, case)
    assert why_not_raise(model) is None
    raise_opset(model)
    raised, feed = to_proto(model, source), {"x": normal(2, 4, 5, 6)}
    assert raised.opset_import[0].version == OPSET
    onnx.shape_inference.infer_shapes(raised, check_type=True, strict_mode=True)
    assert_close(run(raised, feed), run(source, feed), 1e-6)


@pytest.mark.parametrize("op", INCONVERTIBLE)
def test_a_node_that_would_change_its_meaning_keeps_the_model_as_it_is(op):
    opset, build = INCONVERTIBLE[op]
    net = Net(opset)
    model = net.model(build(net, net.attention(*qkv(net))))
    result = fusion_pass.fuse(model, "onnx")
    assert result.model == model
    assert f'{op} "{op}_' in result.report.sites[0].reason
    assert fusion_pass.fuse(model, "ort", verify=False).report.fused == 1


def test_every_release_that_drops_or_changes_an_attribute_has_a_step():
    def attributes(schema):
        return {
            (name, a.default_value.SerializeToString()) for name, a in schema.attributes.items()
        }

    changed = {
        (new.name, new.since_version)
        for new in onnx.defs.get_all_schemas_with_history()
        if not new.domain
        and 9 < new.since_version <= OPSET
        and onnx.defs.has(new.name, new.since_version - 1)
        and attributes(onnx.defs.get_schema(new.name, new.since_version - 1)) - attributes(new)
    }
    assert len(changed) > 20
    assert {(op, version) for op, version in changed if version not in _STEPS.get(op, ())} == set()
