"""Nodes that are attention already."""

import warnings

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

import fusion_pass
from fusion_pass.formats.onnx.sessions import Runner
from models.net import MIN, Net
from tests.support import (
    SK,
    SQ,
    B,
    D,
    H,
    assert_fuses,
    assert_refused,
    description,
    normal,
    op_counts,
    qkv,
    qkv_feed,
    require_opset,
)

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in collect_testcases("Attention")}
NODE_CASES = [name for name in CASES if not name.endswith("_expanded")]


def assert_passes(case, model, *, library=True):
    require_opset(case.model.opset_import[0].version)
    run = Runner(model, library=library)
    for inputs, expected in case.data_sets:
        feed = {value.name: x for value, x in zip(case.model.graph.input, inputs, strict=True)}
        for got, want in zip(run(feed).values(), expected, strict=True):
            assert got.dtype == want.dtype
            # The expected values were themselves computed in the tensors' own type.
            rtol = {"float16": 4 * 2.0**-10, "bfloat16": 4 * 2.0**-7}.get(
                want.dtype.name, case.rtol
            )
            np.testing.assert_allclose(
                got.astype(np.float32), want.astype(np.float32), rtol=rtol, atol=case.atol
            )


def test_the_node_tests_were_found():
    assert len(NODE_CASES) > 60


@pytest.mark.parametrize("name", NODE_CASES)
@pytest.mark.sampled(45)
def test_onnx_node_tests_pass_on_our_kernel(name):
    case = CASES[name]
    if len(case.model.graph.node[0].output) == 4:
        assert_refused(case.model, "its score matrix is also the output")
        return
    require_opset(case.model.opset_import[0].version)
    result = fusion_pass.fuse(case.model)
    counts = op_counts(result.model)
    assert (counts["SDPA"], counts["Attention"]) == (1, 0)
    assert result.report.sites[0].checked_on
    assert_passes(case, result.model)
    assert_passes(case, result.model, library=False)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.endswith("_expanded") and "bf16" not in name]
)
@pytest.mark.sampled(20)
def test_the_same_tests_expanded_into_primitives_keep_their_results(name):
    case = CASES[name]
    result = fusion_pass.fuse(case.model)
    assert result.report.fused == (
        not any("qk_matmul_output" in x.name for x in case.model.graph.output)
    )
    assert_passes(case, result.model)


def test_a_mask_that_feeds_an_attention_node_is_named():
    net = Net(23)
    q, k, v = qkv(net)
    model = net.model(net.Attention(q, k, v, net.Less(net.distance(q, k), 1)))
    assert "causal" in description(assert_fuses(model, qkv_feed()))


def test_a_row_masked_by_a_finite_fill_follows_the_specification_and_the_report_says_so():
    net = Net(23)
    model = net.model(net.Attention(*qkv(net), net.input("mask", ["queries", "keys"])))
    feed = qkv_feed() | {"mask": np.full((SQ, SK), MIN, np.float32)}
    result = fusion_pass.fuse(model, inputs=feed)
    (got,) = Runner(result.model)(feed).values()
    np.testing.assert_allclose(got[:, :, 0], feed["v"].mean(axis=2), atol=1e-6)
    assert "ONNX specification" in result.report.sites[0].notes[0]


OPTIONAL = ("bias", "padding", "attention_bias", "past_k", "past_v")
PAST = {"past_k": normal(B, H, 6, D), "past_v": normal(B, H, 6, D, seed=1)}
LEFT = (np.arange(SQ) >= np.array([[0], [3]])).astype(np.int32)


@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ({}, {}),
        ({"k": normal(B, SK, H * D), "v": normal(B, SK, H * 3)}, {"scale": 0.2}),
        ({"k": normal(B, H, SK, D), "v": normal(B, H, SK, D, seed=1)}, {}),
        (
            {"k": normal(B, H, SK, D), "v": normal(B, H, SK, D, seed=1), "bias": normal(3 * H * D)},
            {},
        ),
        ({"bias": normal(3 * H * D)}, {}),
        ({"padding": LEFT}, {"mask_filter_value": -2.0}),
        ({"padding": LEFT}, {"unidirectional": 1}),
        ({"padding": LEFT * 0}, {"mask_filter_value": MIN}),
        ({"padding": np.array([2, SQ], np.int32)}, {}),
        ({"padding": (normal(B, SQ, SQ) > 0).astype(np.int32)}, {}),
        ({"attention_bias": normal(1, H, SQ, SQ), "padding": LEFT}, {}),
        (PAST, {"unidirectional": 1}),
        (PAST | {"bias": normal(3 * H * D)}, {}),
    ],
)
def test_multi_head_attention_is_fused(extra, attributes):
    feed = {name: normal(B, SQ, H * D, seed=ord(name)) for name in "qkv"} | extra
    net = Net()
    for name, x in feed.items():
        net.input(name, x.shape if "bias" in name else ["batch", *x.shape[1:]], x.dtype)
    inputs = ["q", "k", "v", *(name if name in feed else None for name in OPTIONAL)]
    results = net.MultiHeadAttention(
        *inputs,
        outputs=3 if "past_k" in feed else 1,
        domain="com.microsoft",
        num_heads=H,
        **attributes,
    )
    model = net.model(*results) if "past_k" in feed else net.model(results)
    result = assert_fuses(model, feed, tolerance=1e-3 if "padding" in feed else 2e-5)
    assert "MultiHeadAttention" not in op_counts(result.model)


@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ({}, {}),
        ({"padding": LEFT}, {"mask_filter_value": MIN}),
        ({"padding": LEFT * 0}, {"mask_filter_value": MIN, "scale": 0.1}),
        ({"padding": np.array([2, SQ], np.int32)}, {}),
        ({"padding": np.array([4, SQ, 1, 2], np.int32)}, {}),
        ({"padding": (normal(B, SQ, SQ) > 0).astype(np.int32)}, {}),
        ({"attention_bias": normal(1, H, SQ, SQ)}, {"qkv_hidden_sizes": [40, 40, 16]}),
        ({"padding": LEFT}, {"unidirectional": 1}),
        ({"past": normal(2, B, H, 6, D)}, {"unidirectional": 1}),
        ({"past": normal(2, B, H, 0, D)}, {"unidirectional": 1}),
        ({"padding": np.array([2, 4, 1, 3, 9, 0, 5, 10], np.int32)}, {}),
        ({"padding": np.array([[0], [1]], np.int32)}, {"mask_filter_value": MIN}),
    ],
)
def test_the_attention_of_onnx_runtimes_optimiser_is_fused(extra, attributes):
    feed, net = {"x": normal(B, SQ, 24)} | extra, Net(13)
    for name, x in feed.items():
        shape = {"x": ["batch", "length", 24], "past": [2, "batch", H, "past", D]}
        net.input(name, shape.get(name, [None] * x.ndim), x.dtype)
    results = net.Attention(
        *("x", normal(24, 3 * H * D) / 4, normal(3 * H * D)),
        *(name if name in feed else None for name in ("padding", "past", "attention_bias")),
        outputs=1 + ("past" in feed),
        domain="com.microsoft",
        num_heads=H,
        **attributes,
    )
    model = net.model(*results) if "past" in feed else net.model(results)
    result = assert_fuses(model, feed, tolerance=1e-3 if "padding" in feed else 2e-5)
    assert "Attention" not in op_counts(result.model)


def test_packed_multi_head_attention_is_left_alone():
    net = Net()
    packed = net.input("qkv", [B, SQ, H, 3, D])
    assert_refused(
        net.model(net.MultiHeadAttention(packed, domain="com.microsoft", num_heads=H)), "packed"
    )
