"""Masks and biases that become labels or tables, so that nothing of Sq × Sk is left."""

import numpy as np
import pytest

import fusion_pass
from models.net import MIN
from tests.match.forms import FEEDS, LENGTH, Form, assert_right_or_refused, in_openvino
from tests.support import assert_close, assert_fuses, description, is_linear, normal, run


def same(f, x):
    return f.Equal(f.rows(x), f.columns(x))


def near(f, width):
    return f.Less(f.Sub(f.i, f.j), width)


def band_part(f):
    """As tf2onnx writes it."""
    n = f.size(f.k, 2)
    numbers = f.CumSum(f.Expand(1, f.shape(f.Mul(n, n))), 0, exclusive=1)
    numbers = f.Reshape(numbers, f.shape(n, n))
    return f.Not(f.Greater(f.Sub(f.Mod(numbers, n), f.Div(numbers, n)), 0))


def resets(f):
    return f.CumSum(f.cast(f.Equal(f.Mod(f.ids, 2), 0), np.int64), 1)


def blocks(f):
    """Each element of a small mask stands for four queries and four keys."""
    small = np.random.default_rng(0).random((40, 40)) < 0.6
    return f.Gather(f.Gather(small, f.Div(f.arange(f.q, 2), 4)), f.Div(f.j, 4), axis=1)


TRIANGLE = np.tri(160, dtype=bool)
KEEPS = {
    "query and key": (Form.both, "query mask, key mask"),
    "neither is padding": (
        lambda f: f.Not(f.Or(f.Not(f.rows(f.valid)), f.Not(f.keys()))),
        "query mask, key mask",
    ),
    "a product of masks": (
        lambda f: f.cast(f.Mul(f.rows(f.ids), f.columns(f.ids)), bool),
        "query mask, key mask",
    ),
    "a positive product": (
        lambda f: f.Greater(f.Mul(f.rows(x := f.Sub(f.ids, 1)), f.columns(x)), 0),
        "mask table",
    ),
    "a product of 1": (
        lambda f: f.Equal(f.Mul(f.rows(x := f.Sub(f.ids, 1)), f.columns(x)), 1),
        "mask table",
    ),
    "a positive minimum": (
        lambda f: f.Greater(f.Min(f.rows(f.ids), f.columns(f.ids)), 0),
        "query mask, key mask",
    ),
    "near positions": (
        lambda f: f.LessOrEqual(f.Abs(f.Sub(f.rows(f.ids), f.columns(f.ids))), 1),
        "segments",
    ),
    "query or key": (lambda f: f.Or(f.rows(f.valid), f.keys()), "mask table"),
    "documents": (lambda f: f.And(same(f, f.ids), f.causal()), "causal, segments"),
    "documents in floats": (lambda f: same(f, f.cast(f.ids)), "segments"),
    "documents and both masks": (lambda f: f.And(same(f, f.ids), f.both()), "segments, key mask"),
    "position resets": (lambda f: f.And(same(f, resets(f)), f.causal()), "causal, segments"),
    "chunks": (
        lambda f: f.And(f.Equal(f.Div(f.i, 4), f.Div(f.j, 4)), f.keys()),
        "segments, key mask",
    ),
    "earlier blocks": (lambda f: f.LessOrEqual(f.columns(f.ids), f.rows(f.ids)), "segments"),
    "a window of given positions": (
        lambda f: f.And(
            f.Less(f.Sub(f.rows(f.ids), f.columns(f.ids)), 2),
            f.GreaterOrEqual(f.rows(f.ids), f.columns(f.ids)),
        ),
        "segments",
    ),
    "a window or the first": (
        lambda f: f.And(f.And(f.causal(), f.Or(near(f, 4), f.Less(f.j, 2))), f.keys()),
        "band with exceptions, key mask",
    ),
    "a prefix or causal": (
        lambda f: f.And(f.Or(f.causal(), f.Less(f.j, f.prefix)), f.keys()),
        "band with exceptions, key mask",
    ),
    "a window or global tokens": (
        lambda f: f.Or(f.Less(f.Abs(f.Sub(f.i, f.j)), 3), f.Not(f.both())),
        "band with exceptions",
    ),
    "a prefix in documents": (
        lambda f: f.And(f.Or(f.causal(), f.Less(f.j, f.prefix)), same(f, f.ids)),
        "band with exceptions, segments",
    ),
    "dilated": (
        lambda f: f.And(f.Equal(f.Mod(f.Sub(f.i, f.j), 3), 0), f.keys()),
        "mask table, key mask",
    ),
    "band_part": (band_part, "causal"),
    "rows of a triangle": (
        lambda f: f.Slice(
            f.GatherND(TRIANGLE, f.unsqueeze(f.ids, 1, 3)), [0], f.shape(f.size(f.k, 2)), [3]
        ),
        "causal",
    ),
    "blocks": (blocks, "mask table"),
}
SPELLINGS = {
    "replaced": lambda f, s, keep: f.Where(keep, s, MIN),
    "added": lambda f, s, keep: f.Add(s, f.Mul(f.Sub(1.0, f.cast(keep)), -1e9)),
    "tf2onnx": lambda f, s, keep: f.Add(f.Mul(f.cast(keep), s), f.Mul(-2e38, f.cast(f.Not(keep)))),
}


def masked(name, spelling, opset=18):
    f = Form(opset)
    return f.with_weights(f.Softmax(SPELLINGS[spelling](f, f.scores(), KEEPS[name][0](f)), axis=3))


@pytest.mark.sampled(24)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", KEEPS)
def test_a_predicate_is_named_and_right_in_every_row(name, spelling):
    result = assert_fuses(masked(name, spelling), *FEEDS)
    assert description(result) == f"4 heads of 8, {KEEPS[name][1]}"
    assert not result.report.sites[0].dense and is_linear(result.model, FEEDS[0], LENGTH)


def buckets(f):
    """As T5's: exact when near, and logarithmic beyond."""
    distance = f.Sub(f.j, f.i)
    far = f.cast(f.Mul(f.Log(f.cast(f.Max(f.Abs(distance), 1))), 2.0), np.int64)
    own = f.Where(f.Less(f.Abs(distance), 2), f.Abs(distance), f.Min(far, 7))
    return f.Add(own, f.Mul(f.cast(f.Greater(distance, 0), np.int64), 8))


def by_buckets(f):
    return f.Transpose(f.Gather(normal(16, 4), buckets(f)), perm=[2, 0, 1])


def padding(f):
    return f.Mul(f.Sub(1.0, f.cast(f.keys())), MIN)


BIASES = {
    "buckets": (by_buckets, "bias table"),
    "buckets and padding": (lambda f: f.Add(by_buckets(f), padding(f)), "bias table, key mask"),
    "buckets, causal": (lambda f: f.Where(f.causal(), by_buckets(f), MIN), "causal, bias table"),
    "a table for each head": (
        lambda f: f.Gather(normal(4, 400), f.Add(f.Sub(f.i, f.j), 200), axis=1),
        "bias table",
    ),
    "from the table's end": (lambda f: f.Gather(normal(400), f.Sub(f.i, f.j)), "bias table"),
    "clipped distances": (
        lambda f: f.Gather(normal(11), f.Add(f.Clip(f.Sub(f.j, f.i), -5, 5), 5)),
        "bias table",
    ),
    "a logarithm": (
        lambda f: f.Neg(f.Log(f.Add(f.cast(f.Abs(f.Sub(f.j, f.i))), 1.0))),
        "bias table",
    ),
    "a row for each id": (
        lambda f: f.Slice(
            f.Gather(normal(60, 160), f.unsqueeze(f.ids, 1)), [0], f.shape(f.size(f.k, 2)), [3]
        ),
        "bias table",
    ),
    "a mask of any numbers, or causal": (
        lambda f: f.Mul(f.Max(f.cast(f.columns(f.ids)), f.cast(f.Not(f.causal()))), -3.0),
        "band with exceptions",
    ),
}


def biased(name, opset=18):
    f = Form(opset)
    return f.with_weights(f.Softmax(f.Add(f.scores(), BIASES[name][0](f)), axis=3))


@pytest.mark.parametrize("name", BIASES)
def test_a_relative_bias_becomes_a_table(name):
    result = assert_fuses(biased(name), *FEEDS)
    assert description(result) == f"4 heads of 8, {BIASES[name][1]}"
    assert not result.report.sites[0].dense and is_linear(result.model, FEEDS[0], LENGTH)


def test_a_row_part_plus_a_column_part_over_an_image():
    f = Form()
    q = f.net.input("image", ["batch", 4, 20, 8])
    grid = f.Reshape(q, [0, 4, 4, 5, 8])
    down = f.Einsum(grid, normal(4, 4, 8), equation="bnhwc,hkc->bnhwk")
    across = f.Einsum(grid, normal(5, 5, 8), equation="bnhwc,wkc->bnhwk")
    bias = f.Reshape(f.Add(f.unsqueeze(down, 5), f.unsqueeze(across, 4)), [0, 4, 20, 20])
    model = f.model(f.attention(q, q, q, lambda s: f.Add(s, bias)))
    feed = FEEDS[0] | {"image": normal(3, 4, 20, 8)}
    result = assert_fuses(model, feed)
    assert description(result) == "4 heads of 8, bias table" and is_linear(result.model, feed, 20)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", [*KEEPS, *BIASES])
def test_other_targets_and_runtimes_take_it_as_a_dense_tensor(name):
    model = masked(name, "added") if name in KEEPS else biased(name)
    assert_right_or_refused(model)
    compiled = in_openvino(fusion_pass.fuse(model, verify=False).model)
    assert_close(compiled(FEEDS[0]).to_tuple(), run(model, FEEDS[0]))


def test_the_report_names_a_dense_tensor_and_says_why():
    f = Form()
    given = f.net.input("bias", ["batch", 1, "length", "length"])
    (site,) = fusion_pass.fuse(f.with_weights(f.Softmax(f.Add(f.scores(), given)))).report.sites
    assert site.dense and site.notes == ['"bias" grows as Sq × Sk, since "bias" is an input']


def test_a_bias_for_each_head_and_key_is_not_dense_but_a_stock_causal_mask_with_it_is():
    f = Form()
    given = f.net.input("bias", ["batch", 4, 1, "length"])
    model = f.with_weights(f.Softmax(f.Where(f.causal(), f.Add(f.scores(), given), MIN)))
    assert not fusion_pass.fuse(model).report.to_dict()["sites"][0]["dense"]
    assert fusion_pass.fuse(model, "ort").report.sites[0].dense


def test_more_tables_than_the_op_takes_stay_dense():
    f, scores = Form(), None
    for seed in range(4):
        scores = f.Add(scores or f.scores(), f.Gather(normal(400, seed=seed), f.Sub(f.i, f.j)))
    assert assert_fuses(f.with_weights(f.Softmax(scores)), *FEEDS).report.sites[0].dense


def test_an_element_that_is_never_read_does_not_divide_by_zero():
    f, table = Form(), np.append(np.arange(400) * 7 % 11 + 1, 0)
    bias = f.cast(f.Div(12, f.Gather(table, f.Add(f.i, f.j))))
    assert_fuses(f.with_weights(f.Softmax(f.Add(f.scores(), bias))), *FEEDS)


def test_one_of_several_given_biases_is_dense():
    f = Form()
    bias = f.Gather(f.input("biases", [2, "batch", 4, "length", "length"]), 1)
    model = f.with_weights(f.Softmax(f.Add(f.scores(), bias)))
    result = assert_fuses(model, FEEDS[0] | {"biases": normal(2, 4, 4, LENGTH, LENGTH)})
    assert result.report.sites[0].dense
