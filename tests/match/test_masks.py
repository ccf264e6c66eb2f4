import numpy as np
import pytest

from models.net import MIN, Net
from tests.support import (
    H,
    assert_fuses,
    causal,
    description,
    is_linear,
    normal,
    op_counts,
    qkv,
    qkv_feed,
    run,
)

LENGTH = 23
SLOPES = (2.0 ** -np.arange(1, H + 1, dtype=np.float32)).reshape(H, 1, 1)
EXTRAS = {
    "mask": (["batch", "keys"], np.array([[1] * LENGTH, [0] * 9 + [1] * (LENGTH - 9)])),
    "lengths": (["batch"], np.array([LENGTH, 4])),
    "start": ([], np.array(-3)),
    "starts": (["batch", 1, 1, 1], np.array([5, -2]).reshape(2, 1, 1, 1)),
    "positions": (["queries", 1], np.arange(LENGTH)[::-1, None] // 2),
}


def with_mask(mask, opset=18):
    net = Net(opset)
    q, k, v = qkv(net)
    for name, (shape, _) in EXTRAS.items():
        net.input(name, shape, np.int64)
    feed = qkv_feed(queries=LENGTH, keys=LENGTH) | {
        name: data for name, (_, data) in EXTRAS.items()
    }
    return net.model(net.attention(q, k, v, lambda s: net.Add(s, mask(net)))), feed


def hide(net, keep):
    return net.Where(keep, 0.0, MIN)


def offset(net, by=0):
    return net.Sub(net.arange("k", 2), net.Add(net.unsqueeze(net.arange("q", 2), 1), by))


def padding(net):
    return net.unsqueeze(net.cast("mask", bool), 1, 2)


def square(net):
    return net.shape(net.size("q", 2), net.size("k", 2))


def stored(net, table):
    return net.Slice(table, [0, 0], square(net), [0, 1])


def counting(net, axis):
    return net.CumSum(net.Expand(1, square(net)), axis)


def static_cache(net):
    future = net.cast(net.Greater(net.arange("k", 2), "positions"))
    return net.Mul(net.Trilu(net.Expand(MIN, square(net)), 1), future)


def last_rows(net):
    start = net.Sub(net.size("k", 2), net.size("q", 2))
    return net.Slice(
        np.tri(64, dtype=bool), net.shape(start, 0), net.shape(*[net.size("k", 2)] * 2)
    )


NAMED = [
    (static_cache, "causal"),
    (lambda net: hide(net, last_rows(net)), "causal"),
    (lambda net: hide(net, net.GreaterOrEqual(counting(net, 0), counting(net, 1))), "causal"),
    (
        lambda net: hide(
            net, net.Gather(np.tri(LENGTH, dtype=bool), net.Reshape(net.Sub("positions", 4), [-1]))
        ),
        "causal",
    ),
    (lambda net: hide(net, np.tile(np.tri(LENGTH, dtype=bool), (2, 1, 1, 1))), "causal"),
    (lambda net: net.Log(net.cast(net.And(causal(net), padding(net)))), "causal, key mask"),
    (lambda net: hide(net, net.And(causal(net), padding(net))), "causal, key mask"),
    (lambda net: net.Add(hide(net, causal(net)), hide(net, padding(net))), "causal, key mask"),
    (lambda net: net.Min(hide(net, causal(net)), hide(net, padding(net))), "causal, key mask"),
    (lambda net: net.Where(padding(net), hide(net, causal(net)), MIN), "causal, key mask"),
    (
        lambda net: net.Mul(
            net.Sub(1.0, net.Mul(net.cast(causal(net)), net.cast(padding(net)))), MIN
        ),
        "causal, key mask",
    ),
    (
        lambda net: hide(net, net.And(causal(net), net.Greater(net.distance("q", "k"), -4096))),
        "causal, window 4096",
    ),
    (lambda net: hide(net, net.Less(net.Abs(offset(net)), 3)), "window 5"),
    (lambda net: net.Trilu(net.Expand(-np.inf, square(net)), 1), "causal"),
    (lambda net: hide(net, net.Less(net.cast(offset(net)), 1.0)), "causal"),
    (lambda net: hide(net, net.Less(offset(net, "start"), 1)), "causal"),
    (lambda net: hide(net, net.Less(offset(net, "starts"), 1)), "causal"),
    (lambda net: hide(net, net.LessOrEqual(net.arange("k", 2), "positions")), "causal"),
    (lambda net: hide(net, stored(net, np.tri(64, dtype=bool))), "causal"),
    (lambda net: stored(net, np.triu(np.full((64, 64), MIN, np.float32), 1)), "causal"),
    (
        lambda net: hide(net, stored(net, np.tri(64, dtype=bool) ^ np.tri(64, k=-40, dtype=bool))),
        "causal, window 40",
    ),
    (
        lambda net: hide(net, net.Less(net.arange("k", 2), net.unsqueeze("lengths", 1, 2, 3))),
        "key mask",
    ),
    (lambda net: hide(net, net.Expand(padding(net), square(net))), "key mask"),
    (
        lambda net: net.Where(causal(net), net.Mul(SLOPES, net.cast(net.distance("q", "k"))), MIN),
        "causal, ALiBi",
    ),
    (
        lambda net: net.Add(net.Mul(SLOPES, net.cast(offset(net))), hide(net, causal(net))),
        "ALiBi, causal",
    ),
    (lambda net: net.Mul(net.Neg(net.cast(net.Abs(offset(net)))), SLOPES), "ALiBi"),
    (lambda net: hide(net, net.Greater(net.Abs(offset(net)), 2)), "window 5, row bias"),
    (
        lambda net: hide(net, net.Or(causal(net), net.Less(net.arange("k", 2), 3))),
        "band, key mask, row bias",
    ),
]


@pytest.mark.parametrize(("mask", "words"), NAMED)
def test_a_named_mask_leaves_nothing_quadratic_in_the_graph(mask, words):
    model, feed = with_mask(mask)
    result = assert_fuses(model, feed)
    assert description(result) == f"4 heads of 8, {words}"
    assert not is_linear(model, feed, LENGTH)
    assert is_linear(result.model, feed, LENGTH)


def flawed_triangle():
    table = np.tri(64, dtype=bool)
    table[50, 3] = False
    return table


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (lambda net: hide(net, stored(net, flawed_triangle())), "dense mask"),
        (
            lambda net: net.Add(
                net.Mul(net.cast(causal(net)), 1e9),
                net.Mul(net.Sub(net.cast(padding(net)), 2.0), 1e9),
            ),
            "band with exceptions",
        ),
        (
            lambda net: hide(net, net.Or(causal(net), net.Greater(offset(net, "start"), 3))),
            "mask table",
        ),
        (lambda net: hide(net, net.Equal(net.Mod(offset(net), 2), 0)), "mask table"),
        (lambda net: hide(net, net.Less(net.Add(offset(net), net.arange("k", 2)), 1)), "segments"),
        (lambda net: net.Mul(SLOPES, net.cast(net.Mul(offset(net), offset(net)))), "bias table"),
    ],
)
def test_a_mask_that_only_resembles_a_band_is_not_taken_for_one(mask, words):
    assert description(assert_fuses(*with_mask(mask))) == f"4 heads of 8, {words}"


def test_a_window_longer_than_any_sample_is_kept():
    model, feed = with_mask(
        lambda net: hide(net, net.And(causal(net), net.Greater(net.distance("q", "k"), -300)))
    )
    assert_fuses(model, feed | qkv_feed(queries=400, keys=400))


def test_a_mask_that_is_also_an_output_is_still_built():
    net = Net()
    q, k, v = qkv(net)
    mask = hide(net, causal(net))
    assert_fuses(net.model(net.attention(q, k, v, lambda s: net.Add(s, mask)), mask), qkv_feed())


def two_length_model(keep):
    """The mask's lengths come from another input, which the graph does not tie to Q or K."""
    net = Net()
    q, k, v = qkv(net)
    other = net.input("other", ["rows", "columns"])
    distance = net.Sub(net.arange(other, 1), net.unsqueeze(net.arange(other, 0), 1))
    return net.model(net.attention(q, k, v, lambda s: net.Where(keep(net, distance), s, MIN)))


@pytest.mark.parametrize("op", ["Less", "Greater"])
@pytest.mark.parametrize("bound", [-2, 1])
def test_a_mask_of_one_row_or_one_column_still_broadcasts(op, bound):
    model = two_length_model(lambda net, distance: getattr(net, op)(distance, bound))
    feeds = [qkv_feed() | {"other": normal(rows, columns)} for rows in (5, 1) for columns in (7, 1)]
    assert "dense" not in description(assert_fuses(model, *feeds))


@pytest.mark.parametrize("optimize", [False, True])
def test_a_window_of_one_column_is_caught_at_run_time(optimize):
    model = two_length_model(lambda net, distance: net.Less(net.Abs(distance), 2))
    fused = assert_fuses(model, qkv_feed() | {"other": normal(5, 7)}).model
    with pytest.raises(Exception, match="the_mask_must_be_as_long_as_the_keys"):
        run(fused, qkv_feed() | {"other": normal(5, 1)}, optimize=optimize)


@pytest.mark.parametrize("past", [0, 1, 3])
def test_a_cache_joined_to_a_mask_that_has_no_name(past):
    net = Net()
    q, k, v = qkv(net)
    rows = net.arange(q, 2)
    new = net.cast(net.Mul(rows, net.unsqueeze(rows, 1)))
    old = net.Expand(-1.0, net.shape(net.size(q, 2), net.Sub(net.size(k, 2), net.size(q, 2))))
    model = net.model(net.attention(q, k, v, lambda s: net.Add(s, net.Concat(old, new, axis=1))))
    assert_fuses(model, qkv_feed(queries=4, keys=4 + past))


def test_axes_that_share_a_name_are_not_taken_to_be_equal():
    net = Net()
    q, k, v = (net.input(name, ["batch", H, "sequence", 8]) for name in "qkv")
    model = net.model(net.attention(q, k, v, lambda s: net.Where(causal(net), s, MIN)))
    assert_fuses(model, qkv_feed(queries=3, keys=9), qkv_feed(queries=1, keys=4))


def test_a_mask_may_give_the_output_its_batch():
    net = Net()
    q, k, v = (net.input(name, [1, H, "length", 8]) for name in "qkv")
    other = net.input("other", ["batch"])
    mask = net.Expand(hide(net, causal(net)), net.shape(net.size(other, 0), 1, 1, 1))
    model = net.model(net.attention(q, k, v, lambda s: net.Add(s, mask)))
    assert_fuses(model, qkv_feed(batch=1, keys=5) | {"other": normal(3)})


def test_layers_that_share_a_mask_share_its_key_tensor():
    net = Net()
    x, k, v = qkv(net)
    net.input("mask", ["batch", "keys"], np.int64)
    mask = hide(net, net.And(causal(net), padding(net)))
    for _ in range(5):
        x = net.attention(x, k, v, lambda s: net.Add(s, mask))
    feed = qkv_feed(keys=LENGTH) | {"mask": EXTRAS["mask"][1]}
    assert op_counts(assert_fuses(net.model(x), feed, sites=5).model) == {
        "SDPA": 5,
        "Cast": 1,
        "Unsqueeze": 1,
        "Constant": 1,
    }


def test_a_very_deep_mask_is_cut_off_and_stays_exact():
    def mask(net):
        x = hide(net, causal(net))
        for _ in range(1500):
            x = net.Max(x, x)
        return x

    assert "dense" in description(assert_fuses(*with_mask(mask)))
