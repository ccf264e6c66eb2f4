"""Inputs that have broken other attention fusers."""

import numpy as np
import pytest

import fusion_pass
from models.net import MIN, Net
from tests.support import (
    SK,
    SQ,
    B,
    D,
    H,
    assert_fuses,
    assert_refused,
    assert_same_outputs,
    causal,
    description,
    nodes,
    normal,
    op_counts,
    plain_attention,
    qkv,
    qkv_feed,
    run,
)


def padding(net):
    return net.unsqueeze(net.cast(net.input("mask", ["batch", "keys"], np.int64), bool), 1, 2)


def masked_model(fill=MIN, **sizes):
    net = Net()
    return net.model(
        net.attention(*qkv(net, **sizes), lambda s: net.Add(s, net.Where(padding(net), 0.0, fill)))
    )


@pytest.mark.parametrize("fill", [MIN, -np.inf])
def test_padding_has_no_effect_even_if_it_holds_huge_values(fill):
    mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 1]])
    clean = qkv_feed(batch=3, keys=5) | {"mask": mask}
    dirty = clean | {n: np.where(mask[:, None, :, None], clean[n], np.float32(1e30)) for n in "kv"}
    fused = assert_fuses(masked_model(fill), clean, dirty).model
    np.testing.assert_array_equal(run(fused, clean), run(fused, dirty))


def mean_of_all(feed):
    return feed["v"].mean(axis=2, keepdims=True)


def mean_of_visible(feed):
    return (feed["v"].cumsum(axis=2) / np.arange(1, SK + 1)[:, None])[:, :, -SQ:]


def ordinary(feed):
    net = Net()
    return run(net.model(net.attention(*qkv(net))), {name: feed[name] for name in "qkv"})[0]


@pytest.mark.parametrize(
    ("fill", "second_fill", "guard", "expected"),
    [
        (MIN, False, False, mean_of_all),
        (MIN, False, True, mean_of_all),
        (MIN, True, False, mean_of_visible),
        (-10000.0, False, False, ordinary),
        (-65504.0, False, False, ordinary),
        (-np.inf, False, True, lambda feed: 0),
        (-np.inf, False, False, lambda feed: 0),  # the source gives NaN
    ],
)
def test_a_fully_masked_row_comes_out_as_in_the_source(fill, second_fill, guard, expected):
    net = Net()

    def scores(s):
        s = net.Where(causal(net), s, MIN) if second_fill else s
        return net.Add(s, net.Where(padding(net), 0.0, fill))

    model = net.model(net.attention(*qkv(net), scores, net.nan_guard if guard else lambda p: p))
    feed = qkv_feed() | {"mask": np.zeros((B, SK), np.int64)}
    half_hidden = feed | {"mask": np.arange(B * SK).reshape(B, SK) // SK}
    fused = assert_fuses(model, half_hidden, tolerance=2e-3).model
    for library in (True, False):
        (got,) = run(fused, feed, library=library)
        np.testing.assert_allclose(got, np.broadcast_to(expected(feed), got.shape), atol=1e-2)


@pytest.mark.parametrize(("queries", "keys"), [(1, 7), (3, 7), (7, 3)])
@pytest.mark.parametrize("from_end", [False, True])
def test_the_output_shows_which_keys_a_causal_mask_let_through(queries, keys, from_end):
    net = Net()
    q, k, v = qkv(net)
    keep = (
        causal(net)
        if from_end
        else net.LessOrEqual(net.arange(k, 2), net.unsqueeze(net.arange(q, 2), 1))
    )
    model = net.model(net.attention(q, k, v, lambda s: net.Where(keep, s, -np.inf), net.nan_guard))
    feed = qkv_feed(queries=queries, keys=keys)
    feed["q"][:], feed["v"][:] = 0, np.arange(keys)[:, None]
    result = assert_fuses(model, feed)
    last = np.clip(np.arange(queries) + (keys - queries) * from_end, 0, keys - 1)
    np.testing.assert_allclose(run(result.model, feed)[0][0, 0, :, 0], last / 2, atol=1e-6)
    assert "causal" in description(result)


def half_attention():
    net = Net(dtype=np.float16)
    return net.model(net.attention(*qkv(net, size=64), lambda s: net.Mul(s, 0.125)))


def test_f16_scores_beyond_the_types_range_stay_finite():
    feed = qkv_feed(size=64, dtype=np.float16)
    feed["q"][:] = feed["k"][:] = 40
    fused = fusion_pass.fuse(half_attention(), inputs=feed).model
    for library in (True, False):
        (got,) = run(fused, feed, library=library)
        np.testing.assert_allclose(got, np.broadcast_to(mean_of_all(feed), got.shape), atol=2e-3)


def test_f16_sums_over_many_keys_do_not_overflow():
    feed = qkv_feed(keys=1024, size=64, dtype=np.float16)
    feed["q"][:], feed["v"][:] = 0, 100
    assert (run(fusion_pass.fuse(half_attention()).model, feed)[0] == 100).all()


@pytest.mark.parametrize("visible", [0, 1024])
def test_one_query_finds_the_one_visible_key_among_1025(visible):
    feed = qkv_feed(batch=1, heads=1, kv_heads=1, queries=1, keys=1025, size=128)
    feed["mask"] = (np.arange(1025) == visible).astype(np.int64)[None]
    fused = assert_fuses(masked_model(heads=1, kv_heads=1, size=128), feed).model
    np.testing.assert_array_equal(run(fused, feed)[0][0, 0, 0], feed["v"][0, 0, visible])


@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 2, 0, 3), (3, 1, 2, 0), (0, 1, 3, 2)]
)
@pytest.mark.parametrize("operand", ["q", "k", "v", "output"])
def test_transposes_are_followed_when_all_four_axes_have_one_size(order, operand):
    net = Net()
    inputs = [net.input(name, [4] * 4) for name in "qkv"]
    y = net.attention(*(net.Transpose(x, perm=order) if x == operand else x for x in inputs))
    model = net.model(net.Transpose(y, perm=order) if operand == "output" else y)
    result = assert_fuses(model, qkv_feed(4, 4, 4, 4, 4, 4))
    assert op_counts(result.model)["Transpose"] == (order[3] != 3)


@pytest.mark.parametrize("scale", [1.0, 0.3, -0.3, "input"])
@pytest.mark.parametrize("places", ["q", "k", "s", "qk", "ks"])
@pytest.mark.parametrize("op", ["Mul", "Div"])
def test_a_scale_in_any_position_goes_into_the_op(scale, places, op):
    net, feed = Net(), qkv_feed()
    q, k, v = qkv(net)
    if scale == "input":
        scale, feed["scale"] = net.input("scale", []), np.array(0.7, np.float32)

    def at(place, x):
        return getattr(net, op)(x, scale) if place in places else x

    result = assert_fuses(
        net.model(net.attention(at("q", q), at("k", k), v, lambda s: at("s", s))), feed
    )
    (op_node,) = (node for node in nodes(result.model) if node.op_type == "SDPA")
    assert op_node.input[:3] == ["q", "k", "v"]


@pytest.mark.parametrize(
    ("shape", "words"), [((1, 6, 1, SK), "key bias"), ((B, 6, SQ, SK), "dense bias")]
)
def test_alibi_as_a_tensor_is_passed_as_it_is(shape, words):
    net = Net()
    model = net.model(
        net.attention(*qkv(net, 6, 6), lambda s: net.Add(s, net.input("alibi", shape)))
    )
    slopes = 2.0 ** (-8 * np.arange(1, 7) / 6)
    alibi = np.broadcast_to(slopes[:, None, None] * np.arange(SK), shape).astype(np.float32)
    result = assert_fuses(model, qkv_feed(heads=6, kv_heads=6) | {"alibi": alibi})
    assert words in description(result)
    assert op_counts(result.model) == {"SDPA": 1}


@pytest.mark.parametrize("kv_heads", [1, 2, 3])
def test_grouped_heads_are_not_copied(kv_heads):
    net = Net()
    q, *kv = qkv(net, 6, kv_heads)
    k, v = (net.repeat_heads(x, kv_heads, 6 // kv_heads) for x in kv)
    model = net.model(
        net.attention(q, k, v, lambda s: net.Where(net.And(causal(net), padding(net)), s, MIN))
    )
    mask = np.array([[1] * SK, [0] * 4 + [1] * 3])
    result = assert_fuses(model, qkv_feed(heads=6, kv_heads=kv_heads) | {"mask": mask})
    assert f"{kv_heads} KV head" in description(result)
    assert "Expand" not in op_counts(result.model)


def test_a_kv_cache_that_is_also_an_output_stays_one():
    net = Net()
    q, *new = qkv(net)
    k, v = (net.Concat(net.input(f"past_{x}", ["batch", H, "past", D]), x, axis=2) for x in new)
    keep = net.Less(net.distance(q, k), 1)
    model = net.model(net.attention(q, k, v, lambda s: net.Where(keep, s, MIN)), k, v)
    feeds = [
        qkv_feed(keys=SQ) | {f"past_{x}": normal(B, H, past, D, seed=ord(x)) for x in "kv"}
        for past in (0, 6)
    ]
    result = assert_fuses(model, *feeds)
    assert result.model.graph.output[1:] == model.graph.output[1:]
    assert "causal" in description(result)


@pytest.mark.parametrize("what", ["scores", "probabilities"])
@pytest.mark.parametrize("direct", [True, False])
def test_a_second_use_of_the_matrix_is_the_reason(what, direct):
    net, taken = Net(), []

    def tap(x):
        taken.append(x if direct else net.ReduceMean(x))
        return x

    model = net.model(net.attention(*qkv(net), **{what: tap}), *taken)
    assert_refused(
        model, f"its {what} are also " + ("the graph output" if direct else "used by ReduceMean")
    )


@pytest.mark.parametrize(("axis", "reason"), [(1, "keys alone"), (2, "another axis")])
def test_a_softmax_over_another_axis_is_left_alone(axis, reason):
    net = Net()
    q, k, v = qkv(net)
    assert_refused(
        net.model(
            net.MatMul(
                net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), axis=axis), v
            )
        ),
        reason,
    )


def test_an_old_softmax_that_flattens_several_axes_is_left_alone():
    net = Net(11)
    q, k, v = qkv(net)
    assert_refused(
        net.model(
            net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), axis=2), v)
        ),
        "the keys alone",
    )


def test_a_router_is_left_alone():
    net = Net()
    gates = net.Softmax(net.MatMul(net.input("x", ["tokens", D]), normal(D, 4)))
    assert_refused(net.model(net.MatMul(gates, normal(4, D))), "router")


@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 2), (2, 1, 3, 2)])
def test_operands_of_any_rank_are_fused(leading):
    net, rank = Net(), len(leading) + 2
    feed = {
        name: normal(*leading, length, D, seed=ord(name))
        for name, length in zip("qkv", (SQ, SK, SK), strict=True)
    }
    feed["bias"] = normal(*leading[-1:], 1, SK)
    q, k, v, bias = (net.input(name, x.shape) for name, x in feed.items())
    scores = net.MatMul(q, net.Transpose(k, perm=[*range(rank - 2), rank - 1, rank - 2]))
    assert_fuses(net.model(net.MatMul(net.Softmax(net.Add(scores, bias)), v)), feed)


@pytest.mark.parametrize(
    ("first", "second", "q_shape"),
    [
        ("bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", (B, SQ, H, D)),
        ("...qhd,...khd->...hqk", "...hqk,...khd->...qhd", (B, SQ, H, D)),
        ("bqhd, bkhd -> bqhk", "bqhk, bkhe -> bheq", (B, SQ, H, D)),
        ("bqhgd,bkhd->bhgqk", "bhgqk,bkhd->bqhgd", (B, SQ, H, 3, D)),
    ],
)
def test_einsum_products_are_fused(first, second, q_shape):
    net, feed = (
        Net(),
        {"q": normal(*q_shape), "k": normal(B, SK, H, D), "v": normal(B, SK, H, D, seed=1)},
    )
    q, k, v = (net.input(name, ["batch", *x.shape[1:]]) for name, x in feed.items())
    model = net.model(net.Einsum(net.Softmax(net.Einsum(q, k, equation=first)), v, equation=second))
    assert op_counts(assert_fuses(model, feed).model)["Transpose"] == second.endswith("q")


def test_gemm_products_are_fused():
    net = Net()
    feed = {"q": normal(SQ, D), "k": normal(SK, D), "v": normal(D, SK), "bias": normal(SK)}
    q, k, v, bias = (net.input(name, x.shape) for name, x in feed.items())
    scores = net.Gemm(q, k, bias, transB=1, alpha=0.3, beta=2.0)
    assert_fuses(net.model(net.Gemm(net.Softmax(scores), v, transB=1)), feed)
    net = Net()
    q, k, v, _ = (net.input(name, x.shape) for name, x in feed.items())
    model = net.model(
        net.Gemm(net.Softmax(net.Gemm(q, k, transB=1)), v, normal(D), transB=1, alpha=2.0, beta=0.5)
    )
    assert_fuses(model, feed)


def test_fused_matmul_products_are_fused():
    net = Net()
    q, k, v = qkv(net)
    scores = net.FusedMatMul(q, k, transB=1, alpha=0.3, domain="com.microsoft")
    assert_fuses(
        net.model(net.FusedMatMul(net.Softmax(scores), v, domain="com.microsoft")), qkv_feed()
    )


def rounded(net, x):
    return net.DequantizeLinear(net.QuantizeLinear(x, 0.02, np.int8(0)), 0.02, np.int8(0))


def test_quantised_operands_are_fused():
    net = Net()
    model = net.model(net.attention(*(rounded(net, x) for x in qkv(net))))
    assert op_counts(assert_fuses(model, qkv_feed()).model)["QuantizeLinear"] == 3


@pytest.mark.parametrize("what", ["scores", "probabilities"])
def test_quantising_the_matrix_is_the_reason(what):
    net = Net()
    assert_refused(
        net.model(net.attention(*qkv(net), **{what: lambda x: rounded(net, x)})),
        f"its {what} are quantised",
    )


@pytest.mark.parametrize("size", [1, 40, 72, 80, 256, 512])
def test_any_head_size_and_an_empty_batch_run(size):
    net = Net()
    q, k = (net.input(name, ["batch", f"{name}_length", H * size]) for name in "qk")
    v = net.input("v", ["batch", "k_length", H * 3])
    heads = (
        net.Transpose(net.Reshape(x, [0, 0, H, n]), perm=[0, 2, 1, 3])
        for x, n in ((q, size), (k, size), (v, 3))
    )
    y = net.Transpose(net.attention(*heads, lambda s: net.Mul(s, size**-0.5)), perm=[0, 2, 1, 3])
    feeds = [
        {
            "q": normal(batch, SQ, H * size),
            "k": normal(batch, SK, H * size),
            "v": normal(batch, SK, H * 3),
        }
        for batch in (B, 0)
    ]
    result = assert_fuses(net.model(net.Reshape(y, [0, 0, H * 3])), *feeds)
    assert op_counts(result.model) == {"SDPA": 1}


def test_no_keys_give_zeros():
    assert_fuses(plain_attention(), qkv_feed(keys=0))


def test_projections_by_onnx_runtimes_quantised_ops_need_no_declared_shapes():
    net = Net()
    weights = np.random.default_rng(0).integers(-9, 9, (3, D, D), np.int8)
    x = net.input("x", ["batch", H, "length", D])
    operands = (net.DynamicQuantizeMatMul(x, w, 0.05, domain="com.microsoft") for w in weights)
    assert_fuses(net.model(net.attention(*operands)), {"x": normal(B, H, SK, D)})


def test_one_session_serves_keys_that_grow_from_1_to_200():
    model = plain_attention()
    source, fused = (fusion_pass.ort_session(m) for m in (model, fusion_pass.fuse(model).model))
    for keys in range(1, 201):
        feed = qkv_feed(queries=1, keys=keys)
        np.testing.assert_allclose(fused.run(None, feed), source.run(None, feed), atol=1e-5)


def test_fusing_a_fused_model_changes_nothing():
    model = masked_model()
    once = fusion_pass.fuse(model).model
    twice = fusion_pass.fuse(once)
    assert twice.model == once
    assert "already" in twice.report.notes[0]
    assert_same_outputs(model, twice.model, qkv_feed() | {"mask": np.ones((B, SK), np.int64)})
