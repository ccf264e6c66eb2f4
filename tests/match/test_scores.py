import numpy as np
import pytest

from fusion_pass.match.site import MAX_CHAIN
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
)

BIAS, KEEP = normal(H, SQ, SK), normal(B, 1, SQ, SK) > -0.5


def model_with(scores=lambda net, s: s, probabilities=lambda net, p: p, opset=18):
    net = Net(opset)
    return net.model(
        net.attention(*qkv(net), lambda s: scores(net, s), lambda p: probabilities(net, p))
    )


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        (lambda net, s: net.Mul(net.Add(s, BIAS), -0.4), "dense bias"),
        (lambda net, s: net.Sum(s, BIAS, BIAS[:, :1]), "dense bias, key bias"),
        (lambda net, s: net.Sub(BIAS, s), "dense bias"),
        (lambda net, s: net.Div(net.Where(KEEP, s, -50.0), 8.0), "dense mask"),
        (lambda net, s: net.Where(KEEP, s, BIAS), "dense mask, dense bias"),
        (lambda net, s: net.Mul(net.Tanh(net.Mul(s, 0.1)), 30.0), "soft cap 30"),
        (lambda net, s: net.Mul(net.Tanh(s), -2.0), "soft cap 2"),
        (lambda net, s: net.Mul(s, normal(H, 1, 1)), "run-time scale"),
        (lambda net, s: net.Div(s, net.Sqrt(net.cast(net.size("k", 2)))), "run-time scale"),
        (lambda net, s: net.Clip(s, -1.0), "floor"),
        (lambda net, s: net.Max(net.Add(s, BIAS), MIN), "dense bias, floor"),
        (
            lambda net, s: net.Add(net.Mul(s, net.cast(KEEP)), net.Where(KEEP, 0.0, -1e4)),
            "dense mask",
        ),
        (lambda net, s: net.Sub(s, net.ReduceMax(s, [-1])), "of 8"),
        (lambda net, s: net.Add(s, net.ConstantOfShape(net.Shape(s))), "of 8"),
    ],
)
def test_scores_fold(scores, words):
    assert description(assert_fuses(model_with(scores), qkv_feed())).endswith(words)


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        (lambda net, s: net.Tanh(net.Add(s, BIAS)), "after a bias"),
        (lambda net, s: net.Mul(s, BIAS), "different amount for each key"),
        (lambda net, s: net.Mul(s, s), "used twice"),
        (lambda net, s: net.Relu(s), "comes from Relu"),
        (lambda net, s: net.Clip(s, -1.0, 1.0), "one fixed floor"),
        (lambda net, s: net.cast(net.cast(s, np.float16)), "rounds to float16"),
        (lambda net, s: net.Sub(s, net.ReduceMax(s, [2])), "more than the keys"),
        (lambda net, s: net.Sum(s, *[BIAS] * 9), "more than 8"),
        (
            lambda net, s: [s := net.Identity(s) for _ in range(MAX_CHAIN + 1)][-1],
            f"within {MAX_CHAIN} nodes",
        ),
    ],
)
def test_other_scores_are_left_alone(scores, reason):
    assert_refused(model_with(scores), reason)


@pytest.mark.parametrize(
    "probabilities",
    [
        lambda net, p: net.Dropout(p, 0.5),
        lambda net, p: net.Mul(p, 1.0),
        lambda net, p: net.Where(KEEP[..., :1], p, 0.0),
        lambda net, p: net.Mul(p, np.array([1, 0, 1, 1], np.float32).reshape(H, 1, 1) * 0 + 1),
    ],
)
def test_probabilities_fold(probabilities):
    assert_fuses(model_with(probabilities=probabilities), qkv_feed())


@pytest.mark.parametrize(
    ("probabilities", "reason"),
    [
        (lambda net, p: net.Dropout(p, 0.5, True), "at random"),
        (lambda net, p: net.Mul(p, BIAS), "by an amount of its own"),
        (lambda net, p: net.Where(net.IsNaN(p), 1.0, p), "other than 0"),
        (lambda net, p: net.Sqrt(p), "go to Sqrt"),
    ],
)
def test_other_probabilities_are_left_alone(probabilities, reason):
    assert_refused(model_with(probabilities=probabilities), reason)


def test_zeroing_the_weights_that_are_masked_already_is_fused():
    net = Net()
    keep = net.input("keep", ["batch", 1, "queries", "keys"], bool)
    model = net.model(
        net.attention(
            *qkv(net), lambda s: net.Where(keep, s, MIN), lambda p: net.Where(keep, p, 0.0)
        )
    )
    assert_fuses(model, qkv_feed() | {"keep": KEEP & (np.arange(SQ) != 2)[:, None]})


def test_a_guard_that_tests_the_scores_for_minus_infinity_is_fused():
    net = Net()
    q, k, v = qkv(net)
    scores = net.Where(
        KEEP & (np.arange(SQ) != 2)[:, None],
        net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])),
        -np.inf,
    )
    dead = net.cast(net.ReduceMin(net.cast(net.Equal(scores, -np.inf), np.int64), [-1]), bool)
    assert_fuses(net.model(net.MatMul(net.Where(dead, 0.0, net.Softmax(scores)), v)), qkv_feed())


@pytest.mark.parametrize("first", [False, True])
def test_a_sink_column_is_fused_only_if_that_column_is_dropped(first):
    def model(dropped_first):
        def scores(net, s):
            sinks = net.Expand(normal(H, 1, 1), net.shape(net.size("q", 0), H, net.size("q", 2), 1))
            return net.Concat(*((sinks, s) if first else (s, sinks)), axis=-1)

        return model_with(
            scores,
            lambda net, p: net.Slice(p, *(([1], [2**62]) if dropped_first else ([0], [-1])), [3]),
        )

    assert "sinks" in description(assert_fuses(model(first), qkv_feed()))
    assert_refused(model(not first), "exactly the sink column")


def test_float64_is_left_alone():
    net = Net(dtype=np.float64)
    assert_refused(net.model(net.attention(*qkv(net))), "float64")


def test_f16_operands_that_are_widened_for_the_first_product_stay_f16():
    net = Net(dtype=np.float16)
    q, k, v = qkv(net)
    model = net.model(
        net.attention(net.cast(q, np.float32), net.cast(k, np.float32), v, probabilities=net.cast)
    )
    result = assert_fuses(model, qkv_feed(dtype=np.float16), tolerance=3e-3)
    assert op_counts(result.model) == {"SDPA": 1}


def test_float32_queries_and_keys_are_not_rounded_for_f16_values():
    net = Net()
    q, k = (net.input(name, ["batch", H, f"{name}_length", D]) for name in "qk")
    v = net.input("v", ["batch", H, "k_length", D], np.float16)
    model = net.model(net.attention(q, k, v, probabilities=lambda p: net.cast(p, np.float16)))
    feed = qkv_feed()
    feed |= {"q": feed["q"] * 1e5, "k": feed["k"] * 1e-5, "v": feed["v"].astype(np.float16)}
    assert_fuses(model, feed, tolerance=3e-3)


def test_a_softmax_that_is_spelled_out_is_fused():
    net = Net()
    q, k, v = qkv(net)
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))
    powers = net.Exp(net.Sub(scores, net.ReduceMax(scores, [-1])))
    model = net.model(net.MatMul(net.Div(powers, net.ReduceSum(powers, [-1])), v))
    result = assert_fuses(model, qkv_feed(), qkv_feed(keys=1))
    assert op_counts(result.model) == {"SDPA": 1} and result.report.sites[0].checked_on
