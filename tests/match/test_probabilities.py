"""Softmaxes that are spelled by their parts, and what follows a softmax."""

import numpy as np
import pytest

import fusion_pass
from models.net import MIN, Net
from tests.match.forms import FEEDS, LENGTH, Form, assert_right_or_refused, in_openvino
from tests.support import (
    assert_close,
    assert_fuses,
    assert_refused,
    description,
    is_linear,
    normal,
    op_counts,
    run,
)


def total(f, x):
    return f.ReduceSum(x, [3])


def shifted(f, s):
    return f.Sub(s, f.ReduceMax(s, [3]))


def as_jax(f, s):
    top = f.unsqueeze(f.Max(f.ReduceMax(s, [3], keepdims=0), -np.inf), 3)
    power = f.Exp(f.Sub(s, f.Identity(top)))
    return f.Div(
        power, f.Expand(f.unsqueeze(f.ReduceSum(power, [3], keepdims=0), 3), f.Shape(power))
    )


def as_tensorflow(f, s):
    top = f.ReduceMax(s, [3])
    top = f.Where(f.Or(f.IsInf(top), f.IsNaN(top)), 0.0, top)
    return f.Exp(f.Sub(s, f.Add(f.Log(total(f, f.Exp(f.Sub(s, top)))), top)))


SOFTMAXES = {
    "jax": as_jax,
    "tensorflow": as_tensorflow,
    "ReduceLogSumExp": lambda f, s: f.Exp(f.Sub(s, f.ReduceLogSumExp(s, [3]))),
    "shifted, in logarithms": lambda f, s: f.Exp(
        f.Sub(x := shifted(f, s), f.Log(total(f, f.Exp(x))))
    ),
    "LogSoftmax": lambda f, s: f.Exp(f.LogSoftmax(s, axis=3)),
    "a reciprocal": lambda f, s: f.Mul(x := f.Exp(shifted(f, s)), f.Reciprocal(total(f, x))),
}


@pytest.mark.parametrize("fill", [None, -1e9, MIN])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_a_softmax_by_its_parts_agrees_in_rows_with_no_key_too(name, fill):
    f = Form()
    scores = f.Add(f.scores(), f.Where(f.keys(), 0.0, fill)) if fill else f.scores()
    result = assert_fuses(f.with_weights(SOFTMAXES[name](f, scores)), *FEEDS)
    assert is_linear(result.model, FEEDS[0], LENGTH)


def test_the_division_may_follow_the_product():
    f = Form()
    power = f.Exp(shifted(f, f.Where(f.causal(), f.scores(), MIN)))
    result = assert_fuses(f.model(f.Div(f.MatMul(power, f.v), total(f, power))), *FEEDS)
    assert not op_counts(result.model)["Exp"]


def test_a_sum_over_the_queries_that_is_turned_to_fit_is_no_softmax():
    f = Form()
    power = f.Exp(f.scores())
    wrong = f.unsqueeze(f.ReduceSum(power, [2], keepdims=0), 3)
    assert not fusion_pass.fuse(f.with_weights(f.Div(power, wrong))).report.fused


def guarded(f, x):
    has_weight = f.Greater(own := total(f, x), 0.0)
    return f.Where(has_weight, f.Div(x, f.Where(has_weight, own, 1.0)), 0.0)


def times(f, p, mask):
    return f.Mul(p, f.cast(mask))


def as_keras(f, p, keep):
    return f.Add(times(f, p, keep), f.Mul(0.0, f.cast(f.Not(keep))))


def softmax(f, keep=None, fill=MIN):
    return f.Softmax(f.Add(f.scores(), f.Where(keep, 0.0, fill)) if keep else f.scores())


def nan_to_num(f, p):
    x = f.nan_guard(p)
    for sign, limit in ((f.Less, MIN), (f.Greater, -MIN)):
        x = f.Where(f.And(sign(p, 0.0), f.IsInf(p)), limit, x)
    return x


AFTER = {
    "nan_to_num": (lambda f: nan_to_num(f, softmax(f, f.keys(), -np.inf)), "key mask"),
    "the same mask": (
        lambda f: as_keras(f, softmax(f, keep := f.both()), keep),
        "query mask, key mask",
    ),
    "the same mask, added weakly": (
        lambda f: as_keras(f, softmax(f, keep := f.both(), -1e4), keep),
        "query mask, key mask, row mask",
    ),
    "causal": (lambda f: f.Where(f.causal(), softmax(f), 0.0), "mask after the softmax"),
    "keys": (lambda f: times(f, softmax(f), f.keys()), ""),
    "any numbers for the keys": (lambda f: times(f, softmax(f), f.columns(f.ids)), ""),
    "any numbers for both": (
        lambda f: times(f, softmax(f), f.Mul(f.rows(f.ids), f.columns(f.ids))),
        "",
    ),
    "a factor for each head": (lambda f: f.Div(f.Mul(softmax(f), normal(4, 1, 1)), 3.0), ""),
    "normalised again": (
        lambda f: guarded(f, times(f, softmax(f), f.both())),
        "row mask, key mask",
    ),
    "again, with no guard": (
        lambda f: f.Div(x := times(f, softmax(f), f.causal()), total(f, x)),
        "causal",
    ),
    "again, by any numbers": (
        lambda f: guarded(f, times(f, softmax(f), f.columns(f.ids))),
        "key bias",
    ),
    "again, after another mask": (
        lambda f: guarded(f, times(f, softmax(f, f.causal()), f.keys())),
        "causal",
    ),
    "again, in rows that a fill masks whole": (
        lambda f: f.Div(x := times(f, softmax(f, f.both()), f.keys()), f.Add(total(f, x), 1e-13)),
        "query mask, key mask",
    ),
    "again, with a guard against NaN": (
        lambda f: f.nan_guard(f.Div(x := times(f, softmax(f, f.causal()), f.keys()), total(f, x))),
        "causal",
    ),
    "the second of two fills": (
        lambda f: times(
            f, f.Softmax(f.Where(keep := f.keys(), f.Where(f.causal(), f.scores(), MIN), MIN)), keep
        ),
        "causal, key mask",
    ),
    "again, with an epsilon": (
        lambda f: f.Div(x := times(f, softmax(f), f.causal()), f.Add(total(f, x), 1e-3)),
        "causal, mask after the softmax",
    ),
    "again, by any numbers with an epsilon": (
        lambda f: f.Div(x := times(f, softmax(f), f.columns(f.ids)), f.Add(total(f, x), 1e-3)),
        "key bias",
    ),
}


@pytest.mark.parametrize("name", AFTER)
def test_masks_and_factors_after_the_softmax(name):
    (weights, words), f = AFTER[name], Form()
    result = assert_fuses(f.with_weights(weights(f)), *FEEDS[:2])
    assert description(result).replace(", values of 9", "") == ", ".join(
        filter(None, ["4 heads of 8", words])
    )
    assert is_linear(result.model, FEEDS[0], LENGTH)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", AFTER)
def test_other_targets_and_runtimes_take_them_or_say_why_not(name):
    f = Form()
    assert_right_or_refused(model := f.with_weights(AFTER[name][0](f)), 1e-3)
    compiled = in_openvino(fusion_pass.fuse(model, verify=False).model)
    assert_close(compiled(FEEDS[0]).to_tuple(), run(model, FEEDS[0]))


def test_a_floor_under_the_second_sum_is_left_alone():
    f = Form()
    x = times(f, softmax(f), f.causal())
    assert_refused(f.with_weights(f.Div(x, f.Max(total(f, x), 1e-3))), "also used by")


def two_maps(f):
    other = f.MatMul(f.k, f.Transpose(f.q, perm=[0, 1, 3, 2]))
    return softmax(f, f.keys()), f.Softmax(f.Where(f.causal(), other, MIN))


@pytest.mark.parametrize("target", ["native", "openvino"])
@pytest.mark.parametrize(
    "combine",
    [
        lambda f, p, q: f.Sub(p, f.Mul(normal(4, 1, 1), q)),
        lambda f, p, q: f.Div(f.Add(f.Neg(p), f.Mul(q, 0.7)), 2.0),
    ],
)
def test_a_combination_of_two_softmaxes_becomes_two_ops(combine, target):
    f = Form()
    model = f.with_weights(combine(f, *two_maps(f)))
    if target == "native":
        assert is_linear(assert_fuses(model, *FEEDS, sites=2).model, FEEDS[0], LENGTH)
    else:
        assert fusion_pass.fuse(model, target).report.fused == 2


def test_two_maps_from_one_softmax_share_their_values():
    f = Form()
    maps = f.Reshape(
        softmax(f, f.causal()), f.shape(f.size(f.q, 0), 2, 2, f.size(f.q, 2), f.size(f.k, 2))
    )
    weights = f.Sub(f.Gather(maps, 0, axis=2), f.Mul(0.4, f.Gather(maps, 1, axis=2)))
    result = assert_fuses(f.model(f.MatMul(weights, f.Slice(f.v, [0], [2], [1]))), *FEEDS)
    assert is_linear(result.model, FEEDS[0], LENGTH) and result.report.verification.error < 1e-5


@pytest.mark.parametrize("halves", [((0, 2, 1), (2, 4, 1)), ((1, 4, 2), (0, 4, 2)), None])
def test_two_maps_may_be_halves_of_the_heads(halves):
    f = Form()
    maps = softmax(f, f.causal())
    if halves:
        p, q = (f.Slice(maps, [start], [end], [1], [step]) for start, end, step in halves)
    else:
        p, q = f.Split(maps, [2, 2], axis=1, outputs=2)
    model = f.model(f.MatMul(f.Sub(p, f.Mul(0.4, q)), f.Slice(f.v, [0], [2], [1])))
    assert is_linear(assert_fuses(model, *FEEDS).model, FEEDS[0], LENGTH)


@pytest.mark.parametrize(
    "weights",
    [
        lambda f: f.Add(softmax(f), f.Softmax(f.cast(f.j), axis=0)),
        lambda f: f.Softmax(
            f.Div(f.MatMul(x := f.Exp(f.q), f.Transpose(f.k, perm=[0, 1, 3, 2])), total(f, x))
        ),
        lambda f: SOFTMAXES["ReduceLogSumExp"](f, f.Where(f.keys(), f.scores(), -1e8)),
        lambda f: f.Div(x := f.Exp(f.scores()), f.Add(total(f, x), 1e-3)),
    ],
)
def test_near_misses_are_left_alone_with_a_reason(weights):
    f = Form()
    report = fusion_pass.fuse(f.with_weights(weights(f)), verify=False).report
    assert report.sites and all(x.reason and "bug" not in x.reason for x in report.sites)


def test_rows_that_are_zeroed_may_hold_nan():
    f = Form()
    model = f.with_weights(f.Where(f.both(), softmax(f, f.keys()), 0.0))
    real = FEEDS[0]["valid"][:, None, :, None]
    assert_fuses(model, FEEDS[0] | {"q": np.where(real, FEEDS[0]["q"], np.nan)})


def test_counting_the_keys_that_a_logarithm_absorbs_is_reported_as_dense():
    f = Form()
    scores = f.Where(f.And(f.causal(), f.keys()), f.scores(), MIN)
    result = assert_fuses(f.with_weights(SOFTMAXES["ReduceLogSumExp"](f, scores)), *FEEDS)
    assert result.report.sites[0].dense and "Sq × Sk" in result.report.sites[0].notes[0]


def test_a_model_whose_combination_cannot_be_fused_is_not_changed():
    f = Form()
    maps = (f.Softmax(f.Sin(f.Add(f.scores(), n))) for n in (0.0, 1.0))
    assert fusion_pass.fuse(model := f.with_weights(f.Sub(*maps))).model == model


@pytest.mark.parametrize("opset", [12, 18])
def test_attention_over_two_axes(opset):
    net = Net(opset)
    x = net.input("x", ["batch", "height", "width", 4, 8])
    scores = net.Einsum(x, net.Mul(x, 0.3), equation="bhwnd,bxynd->bnhwxy")
    if opset == 12:
        weights = net.Softmax(scores, axis=4)
    else:
        weights = net.Exp(net.Sub(scores, net.ReduceLogSumExp(scores, [4, 5])))
    model = net.model(net.Einsum(weights, x, equation="bnhwxy,bxynd->bhwnd"))
    assert description(assert_fuses(model, {"x": normal(2, 3, 5, 4, 8)})) == "4 heads of 8"


@pytest.mark.parametrize("heads", [4, "heads"])
def test_a_mask_may_have_more_axes_than_the_scores(heads):
    net = Net()
    q, k, v = (net.input(name, [heads, rows, 8]) for name, rows in (("q", 5), ("k", 7), ("v", 7)))
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))
    model = net.model(net.MatMul(net.Softmax(net.Add(scores, net.input("m", [2, 1, 5, 7]))), v))
    feed = {"q": normal(4, 5, 8), "k": normal(4, 7, 8), "v": normal(4, 7, 8, seed=1)}
    assert_fuses(model, feed | {"m": normal(2, 1, 5, 7)})


def test_blocks_whose_mask_may_stretch_both_the_batch_and_their_number():
    net = Net()
    x = net.input("x", ["batch", "blocks", 2, 5, 8])
    mask = net.input("m", ["batch", "blocks", 1, 1, 5])
    scores = net.Add(net.MatMul(x, net.Transpose(x, perm=[0, 1, 2, 4, 3])), mask)
    sizes = [((2, 3), (2, 3)), ((1, 3), (2, 1)), ((2, 1), (1, 3))]
    feeds = [{"x": normal(*a, 2, 5, 8), "m": normal(*b, 1, 1, 5)} for a, b in sizes]
    assert_fuses(net.model(net.MatMul(net.Softmax(scores), x)), *feeds)


@pytest.mark.parametrize("op", ["QLinearSoftmax", "LogSoftmax", "Hardmax"])
def test_other_kinds_of_softmax_get_a_line_with_a_reason(op):
    net = Net()
    x, zero = net.input("x", [2, 5]), np.uint8(0)
    if op == "QLinearSoftmax":
        x = net.QLinearSoftmax(
            net.QuantizeLinear(x, 0.1), 0.1, zero, 0.01, zero, opset=13, domain="com.microsoft"
        )
    assert_refused(net.model(x if op == "QLinearSoftmax" else getattr(net, op)(x)), f"it is a {op}")
