"""A malformed node must give an ONNX Runtime error: never a crash, and never a stray access."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from onnx import helper, numpy_helper

from fusion_pass.op import reference
from fusion_pass.op.attention import Attention, Layout, Operand, Term
from tests.kernels.cases import random_attention, seeds
from tests.kernels.harness import BF16, error_bound, forced, op_model, open_session
from tests.support import normal


def valid():
    term = Term(
        normal(2, 1, 5, 7), np.ones(7, bool), normal(4, 1, 1), np.zeros(1, np.int64), right=0
    )
    operands = Operand(normal(2, 5, 32), Layout("bshd", 4)), *[Operand(normal(2, 2, 7, 8))] * 2
    return op_model(Attention(*operands, terms=(term,), scales=normal(1), sinks=normal(4, 1, 1)))


def tensor(data, dtype=np.int64):
    return numpy_helper.from_array(np.array(data, dtype))


def test_the_node_that_the_others_spoil_is_valid():
    model, feed = valid()
    assert open_session(model).run(None, feed)[0].shape == (2, 4, 5, 8)


def with_attribute(model, name, value):
    attributes = next(node for node in model.graph.node if node.op_type == "SDPA").attribute
    attributes.remove(next(attribute for attribute in attributes if attribute.name == name))
    if value is not None:
        attributes.append(helper.make_attribute(name, value))
    return model


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layouts", "bhsd bhsd bhsd", "4 layouts"),
        ("layouts", "bhsd,merged_heads=4 bhsd bhsd bhsd", "heads third"),
        ("layouts", "bshd,merged_heads=5 bhsd bhsd bhsd", "does not split into 5 heads"),
        ("layouts", "bshd,merged_heads=-4 bhsd bhsd bhsd", "out of range"),
        ("layouts", "bshd,merged_heads=4 bbsd bhsd bhsd", "permutation"),
        ("layouts", "bshd,merged_heads=4 bhsd bhds bhsd", "permutation"),
        ("layouts", 3, "cannot read attribute layouts"),
        ("settings", "scale=inf", "scale must be finite"),
        ("settings", "scale=1x", "scale must be a number"),
        ("settings", "softcap=-1", "softcap"),
        ("settings", "nan_guard=2", "out of range"),
        ("settings", "dilation=2", '"dilation" is unknown'),
        ("settings", None, "cannot read attribute settings"),
        ("softmax_precision", "fp8", "softmax_precision"),
        ("terms", "multiply", '"multiply" is unknown'),
        ("terms", f"add,left={2**62}", "left is out of range"),
        ("terms", "add,fill=nan", "fill must be a number"),
        ("terms", "add " * 9, "at most 8"),
        ("terms", "", '"bias0" is unknown'),
        ("inputs", "query key value", "more inputs than have names"),
        ("inputs", "key query value", "first input must be the query"),
        ("inputs", "query - value - - - - - -", "key is missing"),
        ("inputs", "query key key - - - - - -", "given twice"),
        ("outputs", "output scores", "outputs .* is unknown"),
    ],
)
def test_a_bad_attribute_is_named(name, value, message):
    model, feed = valid()
    with pytest.raises(Exception, match=f"(?s)fusion_pass::SDPA: .*{message}"):
        open_session(with_attribute(model, name, value)).run(None, feed)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("query_axes", [0, 1, 2], "permutation"),
        ("key_axes", [0, 0, 2, 3], "permutation"),
        ("value_axes", [0, 1, 3, 2], "permutation"),
        ("output_axes", [0, 1, -2, 3], "permutation"),
        ("merged_heads", tensor([4, 0, 0]), "4 numbers"),
        ("merged_heads", tensor([4, 0, 0, 0], np.int32), "wrong type"),
        ("scale", float("nan"), "scale must be a number"),
        ("scale", None, "cannot read attribute scale"),
        ("nan_guard", tensor([]), "one number"),
        ("terms", tensor([[3, 0, 0, 0, 0]]), "action"),
        ("terms", tensor([[0, 0, 0, 0]]), "5 numbers"),
    ],
)
def test_a_bad_attribute_of_version_1_is_named(name, value, message):
    model = onnx.load(Path(__file__).parents[1] / "released/files/decoder.native.onnx")
    model.ClearField("functions")
    with pytest.raises(Exception, match=f"(?s)fusion_pass::SDPA: .*{message}"):
        open_session(with_attribute(model, name, value))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("query", (2, 5, 4, 8), "must have 3 axes"),
        ("query", (3, 5, 32), "batch entries"),
        ("key", (2, 2, 7), "must have 4 axes"),
        ("key", (2, 2, 7, 8, 1), "more than 4 axes"),
        ("key", (2, 3, 7, 8), "whole number of heads"),
        ("key", (2, 0, 7, 8), "whole number of heads"),
        ("key", (2, 2, 7, 9), "columns"),
        ("value", (2, 2, 6, 8), "rows"),
        ("value", (2, 4, 7, 8), "heads"),
        ("bias0", (2, 1, 5, 6), "columns"),
        ("bias0", (2, 2, 5, 7), "heads"),
        ("mask0", (4, 7), "rows"),
        ("mask0", (0,), "columns"),
        ("slopes0", (7,), "columns"),
        ("offset0", (3, 1, 1, 1), "batch entries"),
        ("sinks", (2, 1, 1), "heads"),
        ("scales", (0,), "columns"),
    ],
)
def test_a_bad_shape_is_named(name, shape, message):
    model, feed = valid()
    feed[name] = np.zeros(shape, feed[name].dtype)
    with pytest.raises(Exception, match=f"fusion_pass::SDPA: .*{message}"):
        open_session(model).run(None, feed)


def test_a_bias_of_integers_is_rejected():
    model, feed = op_model(
        Attention(*[Operand(normal(1, 1, 2, 2))] * 3, terms=(Term(np.ones(2, np.int8)),))
    )
    with pytest.raises(Exception, match="unsupported element type"):
        open_session(model).run(None, feed)


@pytest.mark.parametrize(("isa", "threads", "name"), [("mmx", 2, "ISA"), ("", 0, "THREADS")])
def test_a_bad_override_is_named(isa, threads, name):
    with forced(isa, threads), pytest.raises(Exception, match=f"FUSION_PASS_{name} must be"):
        open_session(valid()[0])


@settings(max_examples=300)
@given(seeds)
def test_any_shape_is_either_rejected_or_computed(seed):
    rng, attention = np.random.default_rng(seed), random_attention(seed)
    # A plain run takes no bfloat16, and the shapes are checked alike for every type.
    model, feed = op_model(attention.map(lambda x: x.astype(np.float16) if x.dtype == BF16 else x))
    name = rng.choice(list(feed))
    shape = list(feed[name].shape) or [1]
    shape[rng.integers(len(shape))] = rng.choice([0, 1, 2, 3, 12])
    feed[name] = np.ones(shape[rng.choice([0, 0, 0, 1]) :], feed[name].dtype)
    try:
        (output,) = open_session(model).run(None, feed)
    except Exception as error:
        assert "fusion_pass::SDPA: " in str(error)
    else:
        tensors = iter(feed.values())
        spoilt = attention.map(lambda _: next(tensors))
        assert not np.isnan(output).any()
        if output.size:
            np.testing.assert_allclose(output, reference.attend(spoilt), 0, error_bound(spoilt))
