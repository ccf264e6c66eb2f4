"""Corners of the specification, and of ONNX Runtime, that the shape rules must follow."""

import numpy as np
import onnx
import pytest
from onnx import helper

import fusion_pass
from fusion_pass.formats.onnx.verify.variants import as_specified
from models.net import MIN, Net
from tests.support import (
    SK,
    SQ,
    B,
    D,
    H,
    assert_close,
    assert_fuses,
    assert_refused,
    description,
    normal,
    qkv,
    qkv_feed,
    require_opset,
    run,
)

each_target = pytest.mark.parametrize("target", ["native", "onnx", "ort"])


def assert_same(model, target, *feeds, reference=None):
    result = fusion_pass.fuse(model, target)
    assert result.report.fused == 1, str(result.report)
    for feed in feeds:
        want = run(reference or model, feed)
        assert_close(run(result.model, feed, optimize=True), want)
        assert_close(run(result.model, feed, optimize=True, library=False), want)
    return result


def with_offset(net, q, k, v, offset):
    rows = net.unsqueeze(net.Add(net.arange(q, 2), offset), 1)
    keep = net.LessOrEqual(net.arange(k, 2), rows)
    return net.attention(q, k, v, lambda s: net.Where(keep, s, MIN))


@pytest.mark.parametrize("op", ["Max", "Min"])
@pytest.mark.parametrize("others", [(), (0,), (-1, 0), (-9, 2, 0), (0, 1, -1)])
def test_max_and_min_of_sizes_take_every_operand(op, others):
    net = Net()
    q, k, v = qkv(net)
    offset = getattr(net, op)(net.Sub(net.size(k, 2), net.size(q, 2)), *others)
    feeds = (qkv_feed(queries=i, keys=j) for i, j in ((7, 4), (4, 7), (5, 5)))
    assert_fuses(net.model(with_offset(net, q, k, v, offset)), *feeds)


def test_a_backward_slice_from_before_the_start_takes_the_first_element():
    net = Net()
    q, k, v = qkv(net)
    offset = net.size(net.Slice(net.Shape(q), [-9], [-9], [0], [-1]), 0)
    assert_fuses(net.model(with_offset(net, q, k, v, offset)), qkv_feed())


@each_target
@pytest.mark.parametrize("empty", ["first", "last"])
def test_an_empty_input_of_a_concat_may_have_another_batch(target, empty):
    net = Net()
    q, k, v = qkv(net)
    more = net.input("more", ["batch", H, "more", D])
    k, v = (net.Concat(*[more, x][:: 1 if empty == "first" else -1], axis=2) for x in (k, v))
    feeds = [qkv_feed(batch=3) | {"more": normal(n, H, m, D)} for n, m in ((1, 0), (2, 0), (3, 2))]
    assert_same(net.model(net.attention(q, k, v)), target, *feeds)


@each_target
@pytest.mark.parametrize("hider", ["input", "weight"])
def test_a_subgraphs_tensor_may_hide_an_outer_one_that_the_op_needs(target, hider):
    net = Net()
    q, k, v = qkv(net)
    queries, rows, body = net.Tanh(q), net.arange(q, 2), net.body()
    rows, columns = net.unsqueeze(net.Add(rows, net.size(q, 2)), 1), net.arange(k, 2)
    body.input("step", [], np.int64)
    going, state = body.input("going", [], bool), body.input(q if hider == "input" else "x", [1])
    if hider == "weight":
        body.graph.initializer.append(onnx.numpy_helper.from_array(normal(1), q))
    y = body.attention(queries, k, v, lambda s: body.Where(body.LessOrEqual(columns, rows), s, MIN))
    graph = body.finish(body.Identity(going), body.Add(state, q), y)
    for output, dtype in zip(graph.output, (bool, None, None), strict=True):
        output.type.tensor_type.elem_type = net.code(dtype)
    model = net.model(net.Loop(1, True, normal(1), body=graph, outputs=2)[1])
    assert_same(model, target, qkv_feed(queries=3, keys=9))


@pytest.mark.parametrize(("queries", "keys", "past"), [(3, 7, 0), (1, 4, 0), (5, 5, 0), (3, 5, 2)])
def test_the_last_query_of_a_unidirectional_node_sees_every_key(queries, keys, past):
    net = Net()
    feed = {x: normal(B, queries if x == "q" else keys, H * D, seed=ord(x)) for x in "qkv"}
    feed |= {
        name: normal(B, H, past, D, seed=len(name)) for name in ("pk", "p_v")[: 2 * bool(past)]
    }
    for name, x in feed.items():
        net.input(name, ["batch", "length", H * D] if x.ndim == 3 else ["batch", H, "past", D])
    inputs = [*"qkv", None, None, None, *list(feed)[3:]]
    outputs = net.MultiHeadAttention(
        *inputs, domain="com.microsoft", num_heads=H, unidirectional=1, outputs=3 if past else 1
    )
    assert_fuses(net.model(*outputs) if past else net.model(outputs), feed)


@pytest.mark.parametrize("name", ["keys", "other"])
@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_from_opset_24_a_short_mask_hides_the_other_keys_whatever_its_axis_is_named(name, dtype):
    require_opset(24)
    net = Net(24)
    model = net.model(
        net.Attention(*qkv(net), net.input("m", ["batch", 1, "queries", name], dtype))
    )
    masks = (normal(B, 1, SQ, n) for n in (1, 4, SK, SK + 2))
    feeds = [qkv_feed() | {"m": x if dtype is not bool else x > -1} for x in masks]
    assert_same(model, "native", *feeds, reference=as_specified(model))


def test_a_causal_mask_of_unproved_length_is_still_named_at_opset_24():
    require_opset(24)
    net = Net(24)
    q, k, v = qkv(net)
    other = net.input("other", [1, 1, "length", 1])
    model = net.model(net.Attention(q, k, v, net.Less(net.distance(q, other), 1)))
    feeds = [qkv_feed() | {"other": normal(1, 1, n, 1)} for n in (SQ, SK)]
    result = assert_same(model, "native", *feeds, reference=as_specified(model))
    assert "causal" in description(result) and "dense" not in description(result)


def test_at_opset_23_a_mask_of_one_column_is_left_alone():
    net = Net(23)
    model = net.model(net.Attention(*qkv(net), net.input("mask", ["queries", 1])))
    assert_refused(model, "runtimes disagree")


def test_a_negative_soft_cap_is_left_alone():
    net = Net(23)
    assert_refused(net.model(net.Attention(*qkv(net), softcap=-2.0)), "soft cap is negative")


def test_an_attribute_from_a_later_release_is_not_ignored():
    net = Net(23)
    model = net.model(net.Attention(*qkv(net)))
    model.graph.node[0].attribute.append(helper.make_attribute("dilation", 2))
    assert_refused(model, 'the attribute "dilation"')


def test_one_query_may_be_broadcast_over_the_rows_of_an_offset():
    net = Net()
    q, k, v = qkv(net)
    keep = net.Less(net.arange(k, 2), net.input("ends", ["queries", 1], np.int64))
    model = net.model(net.attention(q, k, v, lambda s: net.Where(keep, s, MIN)))
    assert_fuses(model, qkv_feed(queries=1) | {"ends": np.array([[2], [5], [7]])})


@each_target
def test_a_prefix_or_causal_mask_suits_the_stock_ops(target):
    net = Net()
    q, k, v = qkv(net)
    prefix = net.Less(net.arange(k, 2), net.input("prefix", ["batch", 1, 1, 1], np.int64))
    keep = net.Or(prefix, net.LessOrEqual(net.arange(k, 2), net.unsqueeze(net.arange(q, 2), 1)))
    model = net.model(net.attention(q, k, v, lambda s: net.Add(s, net.Where(keep, 0.0, MIN))))
    assert_same(model, target, qkv_feed() | {"prefix": np.array([0, 3]).reshape(2, 1, 1, 1)})
