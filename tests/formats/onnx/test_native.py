from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from onnx import helper, numpy_helper

import fusion_pass
from fusion_pass.formats.onnx import body
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.graph.names import Names
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.op import reference
from models import exported
from models.net import MIN, Net
from tests.kernels.cases import random_attention, seeds
from tests.kernels.harness import error_bound, op_model
from tests.support import (
    SK,
    SQ,
    B,
    D,
    H,
    assert_fuses,
    assert_refused,
    assert_same_outputs,
    normal,
    op_counts,
    optimised_ops,
    plain_attention,
    qkv,
    qkv_feed,
    require_opset,
)


@settings(max_examples=150)
@given(seeds)
def test_the_function_body_matches_the_reference_in_every_opset(seed):
    attention, opset = random_attention(seed), [9, 10, 11, 12, 13, 17, 18, 21, 23][seed % 9]
    proto, feed = op_model(attention)
    model = ir.from_proto(proto)
    if any(x.dtype.name == "bfloat16" for x in feed.values()):
        opset = max(opset, 13)
    model.opset_imports[""] = opset
    facts, fixed = Facts(), seed % 2

    def stand_in(x):
        return recipe.outside(facts, None, x.dtype, x.shape if fixed else [None] * x.ndim)

    body.define(model, {model.graph[0]: attention.map(stand_in)}, Names())
    (got,) = Runner(ir.to_proto(model), library=False)(feed).values()
    np.testing.assert_allclose(
        got.astype(np.float64), reference.attend(attention), rtol=0, atol=error_bound(attention)
    )


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11, 12, 13, 14, 21, 24])
def test_the_opset_stays_as_it_was(opset):
    require_opset(opset)
    net = Net(opset)
    q, k, v = (
        net.Transpose(
            net.Reshape(net.input(x, ["batch", "length", H * D]), [0, 0, H, D]), perm=[0, 2, 1, 3]
        )
        for x in "qkv"
    )
    mask = net.Mul(net.Sub(1.0, net.unsqueeze(net.input("mask", ["batch", "length"]), 1, 2)), -1e4)
    y = net.attention(q, k, v, lambda s: net.Add(net.Div(s, 3.0), mask))
    model = net.model(net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, H * D]))
    feed = {x: normal(B, SK, H * D, seed=ord(x)) for x in "qkv"} | {
        "mask": np.tri(B, SK, 3, np.float32)
    }
    result = assert_fuses(model, feed)
    assert {(x.domain, x.version) for x in result.model.opset_import} == {
        ("", opset),
        ("fusion_pass", 2),
    }
    assert result.report.sites[0].checked_on == "captured"


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_a_stored_causal_mask_in_an_old_opset(opset):
    net = Net(opset)
    q, k, v = (net.input(x, ["batch", H, SK, D]) for x in "qkv")
    keep = np.tri(SK, dtype=np.float32)
    model = net.model(net.attention(q, k, v, lambda s: net.Add(s, (1 - keep) * np.float32(-1e4))))
    assert_fuses(model, qkv_feed(queries=SK))


def test_an_opset_that_no_runtime_takes_is_left_alone():
    assert_refused(plain_attention(6), "opset 6")


def test_weights_of_ir_version_3_do_not_become_inputs():
    model = plain_attention(8)
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info(model.graph.initializer[0].name, 1, []))
    assert [value.name for value in assert_fuses(model, qkv_feed()).model.graph.input] == [
        "q",
        "k",
        "v",
    ]


def test_a_weight_that_the_caller_may_override_is_no_constant():
    model = plain_attention()
    name = model.graph.initializer[0].name
    model.graph.input.append(helper.make_tensor_value_info(name, 1, []))
    result = assert_fuses(model, qkv_feed(), qkv_feed() | {name: np.array(2, np.float32)})
    assert result.report.sites[0].checked_on


def test_sparse_weights_are_kept():
    net = Net()
    model = net.model(net.Add(net.attention(*qkv(net)), "sparse"))
    values, indices = (
        numpy_helper.from_array(np.ones(1, np.float32), "sparse"),
        numpy_helper.from_array(np.array([2]), "at"),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [D]))
    assert_fuses(model, qkv_feed())


@pytest.mark.parametrize("name", ["bert.dynamo.sdpa.tf5", "llama.torchscript.sdpa.past.tf4"])
def test_the_interface_and_the_metadata_stay_and_the_callers_model_is_untouched(name):
    model = exported.load(name)
    model.doc_string, model.model_version, model.domain = "about", 7, "example"
    model.metadata_props.add(key="licence", value="none")
    before = model.SerializeToString()
    fused = fusion_pass.fuse(model).model
    assert model.SerializeToString() == before
    for field in (
        "doc_string",
        "model_version",
        "domain",
        "metadata_props",
        "producer_name",
        "producer_version",
    ):
        assert getattr(fused, field) == getattr(model, field)
    assert (fused.graph.name, fused.graph.input, fused.graph.output) == (
        model.graph.name,
        model.graph.input,
        model.graph.output,
    )
    onnx.checker.check_model(fused, full_check=True)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("fixed", [False, True])
def test_sites_with_different_features_share_one_body(opset, fixed):
    net = Net(opset)
    q, k, v = (net.input(name, x.shape) for name, x in qkv_feed().items()) if fixed else qkv(net)
    causal = net.Less(net.distance(q, k), 1)
    outputs = [
        net.attention(q, k, v),
        net.attention(q, k, v, lambda s: net.Where(causal, net.Tanh(s), MIN), net.nan_guard),
        net.attention(q, k, v, lambda s: net.Max(net.Add(s, normal(SQ, SK)), -0.5)),
        net.attention(
            q, k, v, lambda s: net.Add(net.Mul(s, normal(H, 1, 1)), net.Where(causal, 0.0, -3.0))
        ),
    ]
    merged = net.Reshape(net.Transpose(net.attention(q, v, k), perm=[0, 2, 1, 3]), [0, 0, H * D])
    assert len(assert_fuses(net.model(*outputs, merged), qkv_feed(), sites=5).model.functions) == 1


@pytest.mark.parametrize("version", [1, 2])
def test_attention_added_to_a_fused_model_is_fused_beside_the_old_ops(version):
    released = onnx.load(Path(__file__).parents[2] / "released/files/features.native.onnx")
    model = released if version == 1 else fusion_pass.fuse(plain_attention()).model
    extras = {"scale": np.array(0.2, "f"), "shift": np.array(1), "bias": normal(1, H, SQ, SK)}
    net = Net()
    net._count = iter(range(1000, 1100))
    y = net.attention("q", "k", "v", lambda s: net.Add(s, normal(SQ, SK)))
    model.graph.MergeFrom(net.model(y).graph)
    fused = fusion_pass.fuse(model).model
    assert (op_counts(fused)["SDPA"], len(fused.functions)) == (op_counts(model)["SDPA"] + 1, 1)
    assert_same_outputs(model, fused, qkv_feed() | (extras if version == 1 else {}))


@pytest.mark.parametrize(
    ("name", "is_made"), [("bert.dynamo.sdpa.tf5", True), ("deberta.torchscript.eager.tf4", False)]
)
def test_the_runtime_joins_a_residual_to_its_norm_only_if_it_did_before(name, is_made, tmp_path):
    source = exported.load(name)
    fused = fusion_pass.fuse(source, verify=False).model
    before, after = (optimised_ops(x, tmp_path)["SkipLayerNormalization"] for x in (source, fused))
    assert bool(before) == bool(after) == is_made
