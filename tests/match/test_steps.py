"""The cache and the rotation around plain attention, and around the stock ops."""

import numpy as np
import pytest
from onnx import helper

import fusion_pass
from fusion_pass import OptionError
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.verify.generation import STEPS
from fusion_pass.verify.samples import Trial
from models import exported
from models.generating import MS, tables
from models.net import Net
from tests.support import (
    accepted_feed,
    assert_close,
    assert_fuses,
    description,
    normal,
    op_counts,
    plain_attention,
    qkv,
    qkv_feed,
    require_opset,
    run,
)

B, H, S, P, D = 2, 4, 3, 5, 8


def inputs(net, feed, **shapes):
    """Each is a shape in which a letter is an axis that is not fixed."""
    sizes = {"b": B, "s": S, "p": P}
    for name, shape in shapes.items():
        feed[name] = normal(*(sizes.get(n, n) for n in shape), seed=len(feed), dtype=net.dtype)
        yield net.input(name, shape)


def projected(net, feed):
    """Q, K and V as [batch, heads, new, features], which the graph proves alike."""
    (x,) = inputs(net, feed, x=[B, S, H * D])
    products = (net.MatMul(x, normal(H * D, H * D, seed=i, dtype=net.dtype) / 6) for i in range(3))
    return [net.Transpose(net.Reshape(y, [0, 0, H, D]), perm=[0, 2, 1, 3]) for y in products]


def cut(net, x, start, end, step=1):
    return net.Slice(x, [start], [end], [-1], [step])


def halves(net, x, cos, sin, n=D):
    partner = net.Concat(net.Neg(cut(net, x, n // 2, n)), cut(net, x, 0, n // 2), axis=-1)
    return net.Add(net.Mul(x, cos), net.Mul(sin, partner))


def neighbours(net, x, cos, sin):
    pair = [net.unsqueeze(y, 4) for y in (net.Neg(cut(net, x, 1, D, 2)), cut(net, x, 0, D, 2))]
    return net.Add(
        net.Mul(x, cos), net.Mul(net.Reshape(net.Concat(*pair, axis=4), [0, 0, 0, D]), sin)
    )


def by_pairs(net, x, cos, sin):
    a, b = net.Split(x, axis=3, num_outputs=2, outputs=2)
    low, high = net.Sub(net.Mul(a, cos), net.Mul(b, sin)), net.Add(net.Mul(b, cos), net.Mul(a, sin))
    return net.Concat(low, high, axis=3)


def partly(net, x, cos, sin):
    return net.Concat(halves(net, cut(net, x, 0, 4), cos, sin, 4), cut(net, x, 4, D), axis=3)


def unsigned(net, x, cos, sin):
    partner = net.Concat(cut(net, x, D // 2, D), cut(net, x, 0, D // 2), axis=-1)
    return net.Add(net.Mul(x, cos), net.Mul(partner, sin))


def lopsided(net, x, cos, sin):
    partner = net.Concat(net.Neg(cut(net, x, 2, D)), cut(net, x, 0, 2), axis=-1)
    return net.Add(net.Mul(x, cos), net.Mul(partner, sin))


@pytest.mark.parametrize(
    ("for_q", "for_k", "table", "is_taken"),
    [
        (halves, halves, [B, 1, S, D], True),
        (neighbours, neighbours, [S, D], True),
        (by_pairs, by_pairs, [1, 1, S, D // 2], True),
        (partly, partly, [S, 4], True),
        (halves, neighbours, [S, D], False),
        (halves, lambda net, x, cos, sin: halves(net, x, sin, cos), [S, D], False),
        (halves, lambda net, x, *_: x, [S, D], False),
        (unsigned, unsigned, [S, D], False),
        (lopsided, lopsided, [S, D], False),
        (halves, halves, [1, H, S, D], False),
        (halves, halves, [S, 1], False),
    ],
)
def test_a_rotation_is_taken_in_only_where_it_is_proved(for_q, for_k, table, is_taken):
    net, feed = Net(), {}
    (q, k, v), angles = projected(net, feed), [*inputs(net, feed, cos=table, sin=table)]
    model = net.model(net.attention(for_q(net, q, *angles), for_k(net, k, *angles), v))
    result = assert_fuses(model, feed)
    assert ("rotary" in description(result)) == is_taken
    assert (op_counts(result.model)["Mul"] == 0) == is_taken


@pytest.mark.parametrize("cache", [np.float32, np.float16])
def test_the_concat_of_a_cache_is_taken_in(cache):
    net, feed = Net(), {}
    q, *new = projected(net, feed)
    presents = []
    for name, x in zip(("pk", "pv"), new, strict=True):
        feed[name] = normal(B, H, P, D, seed=len(feed), dtype=cache)
        x = x if cache == np.float32 else net.cast(x, cache)
        presents.append(net.Concat(net.input(name, [B, H, "p", D], cache), x, axis=2))
    model = net.model(net.attention(q, *map(net.cast, presents)), *presents)
    empty = feed | {name: feed[name][:, :, :0] for name in ("pk", "pv")}
    result = assert_fuses(model, feed, empty, tolerance=2e-5 if cache == np.float32 else 1e-3)
    assert description(result).endswith("cache") and result.report.verification.steps == STEPS
    assert not {"Concat", "Transpose", "Cast"} & op_counts(result.model).keys()


def test_a_cache_that_the_query_is_made_from_stays_outside():
    net, feed = Net(), {}
    (q, *new), pasts = projected(net, feed), inputs(net, feed, pk=[B, H, "p", D], pv=[B, H, "p", D])
    k, v = (net.Concat(*pair, axis=2) for pair in zip(pasts, new, strict=True))
    result = assert_fuses(net.model(net.attention(net.Add(q, net.ReduceMean(k)), k, v), k, v), feed)
    assert "cache" not in description(result)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("kind", ["standard", "tables by token", "contributed", "first position"])
def test_the_stock_ops_give_up_their_past_and_their_rotation(kind, interleaved):
    standard = kind in ("standard", "tables by token")
    net, feed = Net(23 if standard else 21), {}
    shapes = dict.fromkeys("qkv", ("b", "s", H * D)) | dict.fromkeys(("pk", "pv"), ("b", H, "p", D))
    x, _, v, *pasts = inputs(net, feed, **shapes)
    q, k = (net.MatMul(x, normal(H * D, H * D, seed=i) / 6) for i in range(2))
    feed["ids"] = np.array([4]) if kind == "first position" else np.arange(B * S).reshape(B, S)
    ids = net.input("ids", [1] if kind == "first position" else ["b", "s"], np.int64)
    angles, options = (
        [*map(net.weight, tables(256, D))],
        {"num_heads": H, "interleaved": interleaved},
    )
    if standard:
        given = [net.Gather(t, ids) for t in angles] if "token" in kind else [*angles, ids]
        q, k = (net.RotaryEmbedding(y, *given, **options) for y in (q, k))
        outputs = net.Attention(
            q, k, v, None, *pasts, q_num_heads=H, kv_num_heads=H, is_causal=1, outputs=3
        )
    else:
        q, k = (net.RotaryEmbedding(y, ids, *angles, domain=MS, **options) for y in (q, k))
        v = net.Neg(x)
        outputs = net.MultiHeadAttention(
            q, k, v, *[None] * 3, *pasts, domain=MS, num_heads=H, outputs=3
        )
    result = assert_fuses(net.model(*outputs), feed)
    assert description(result).endswith("rotary, cache")
    assert not {"RotaryEmbedding", "Transpose"} & op_counts(result.model).keys()


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_that_is_scattered_into_is_written_in_place(mode):
    require_opset(24)
    net, feed = Net(24), {"at": np.array([4, 0]), "lengths": np.array([7, 3])}
    at, lengths = (net.input(name, [B], np.int64) for name in feed)
    q, *new = projected(net, feed)
    pasts = inputs(net, feed, pk=[B, H, 16, D], pv=[B, H, 16, D])
    k, v = (net.TensorScatter(*pair, at, mode=mode) for pair in zip(pasts, new, strict=True))
    model = net.model(net.Attention(q, k, v, None, None, None, lengths, is_causal=1), k, v)
    result = assert_fuses(model, feed)
    assert op_counts(result.model)["TensorScatter"] == (0 if mode == "linear" else 2)
    assert result.report.verification.shared_cache == (mode == "linear")


DECODERS = [name for name in exported.names() if ".past." in name and "bloom" not in name]


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.sampled(3)
def test_a_real_decoder_generates_in_one_buffer(name):
    model = exported.load(name)
    result = fusion_pass.fuse(model, cache="in-place")
    assert all(site.description.endswith("cache") for site in result.report.sites)
    assert result.report.verification.shared_cache
    # A left-padded batch, in a buffer with room to spare.
    feed = accepted_feed(model, Trial(3, 6, "left"))
    names = [x.name for x in model.graph.output]
    pasts = [x.name for x in model.graph.input if len(x.type.tensor_type.shape.dim) == 4]
    spare = ((0, 0), (0, 0), (0, 9), (0, 0))
    buffers = {x: np.pad(feed[x], spare, constant_values=np.nan) for x in pasts}
    got = Runner(result.model, optimize=True).sharing(
        dict(zip(pasts, names[1:], strict=True)), feed | buffers
    )
    want = run(model, feed)
    rows = want[1].shape[2]
    assert_close([got[names[0]], *(x[:, :, :rows] for x in buffers.values())], want, 1e-4)


@pytest.mark.parametrize("name", [name for name in DECODERS if "llama" in name or "qwen" in name])
def test_real_exports_give_up_their_rotation(name):
    sites = fusion_pass.fuse(exported.load(name), verify=False).report.sites
    assert [site.description.endswith("rotary, cache") for site in sites] == [True, True]


def test_openvino_still_runs_a_file_whose_ops_hold_the_cache():
    model = exported.load("llama.torchscript.sdpa.past.tf4")
    feed = accepted_feed(model, Trial(2, 6, "right"))
    fused = fusion_pass.fuse(model, verify=False).model
    compiled = fusion_pass.compile_openvino(fused, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_close([compiled(feed)[x.name] for x in model.graph.output], run(model, feed), 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "in-place"}, "no fused site joins new keys and values to a past"),
        ({"cache": "inplace"}, "choose in-place"),
        ({"cache": "in-place", "target": "ort"}, "only the target native"),
    ],
)
def test_a_cache_that_cannot_be_kept_in_place_is_an_error(options, message):
    with pytest.raises(OptionError, match=message):
        fusion_pass.fuse(plain_attention(), **options)


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("Neg", ["past.1.value"], 'is also read by the node "spy"'),
        ("Concat", ["copy", "copy"], '"seen" is a cache that no fused site holds'),
    ],
)
def test_a_cache_that_other_nodes_use_cannot_be_kept_in_place(op, inputs, message):
    model = exported.load("llama.torchscript.sdpa.past.tf4")
    axis = {"axis": 2} if op == "Concat" else {}
    model.graph.node.append(helper.make_node("Identity", ["past.1.value"], ["copy"]))
    model.graph.node.append(helper.make_node(op, inputs, ["seen"], "spy", **axis))
    model.graph.output.add(name="seen").type.tensor_type.elem_type = 1
    with pytest.raises(OptionError, match=message):
        fusion_pass.fuse(model, cache="in-place")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_cached_site_and_a_plain_one_share_a_model(dtype):
    net, feed = Net(dtype=dtype), {}
    (q, *new), pasts = projected(net, feed), inputs(net, feed, pk=[B, H, "p", D], pv=[B, H, "p", D])
    k, v = (net.Concat(*pair, axis=2) for pair in zip(pasts, new, strict=True))
    (memory,) = inputs(net, feed, memory=[B, H, 7, D])
    model = net.model(net.attention(net.attention(q, k, v), memory, memory), k, v)
    tolerance = 2e-5 if dtype == np.float32 else 2e-2
    result = assert_fuses(model, feed, sites=2, tolerance=tolerance)
    assert ["cache" in site.description for site in result.report.sites] == [True, False]
    compiled = fusion_pass.compile_openvino(
        result.model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    assert_close(compiled(feed).to_tuple(), run(model, feed), tolerance)


def test_two_sites_whose_queries_read_each_others_cache_are_fused():
    net, feed = Net(), {}
    q, *new = projected(net, feed)
    pasts = [*inputs(net, feed, **{name: [B, H, "p", D] for name in "klvw"})]
    k, other_k, v, other_v = (net.Concat(x, new[i // 2], axis=2) for i, x in enumerate(pasts))
    first = net.attention(net.Add(q, net.ReduceMean(other_v)), k, v)
    second = net.attention(net.Add(q, net.ReduceMean(v)), other_k, other_v)
    assert_fuses(net.model(first, second), feed, sites=2)


@pytest.mark.parametrize(
    "shapes",
    [
        {"q": (1, 1), "k": (1, 1), "v": (2, 3), "cos": (2, 3), "pk": (2, 4), "pv": (2, 4)},
        {"q": (2, 3), "k": (2, 3), "v": (1, 5), "cos": (1, 1), "pk": (2, 4), "pv": (1, 2)},
    ],
)
def test_the_step_stretches_and_joins_whatever_the_source_does(shapes):
    net, feed = Net(), {}
    for name, (batch, rows) in (shapes | {"sin": shapes["cos"]}).items():
        heads = 1 if name in ("cos", "sin") else H
        net.input(name, ["batch", heads, "length", D])
        feed[name] = normal(batch, heads, rows, D, seed=len(feed))
    q, k = (halves(net, x, "cos", "sin") for x in "qk")
    k, v = net.Concat("pk", k, axis=2), net.Concat("pv", "v", axis=2)
    model = net.model(net.attention(q, k, v), k, v)
    result = fusion_pass.fuse(model)
    assert description(result).endswith("rotary, cache")
    for library in (True, False):
        got = run(result.model, feed, library=library, optimize=True)
        assert_close(got, run(model, feed, reuse=False))


def test_heads_that_are_repeated_to_another_caches_length_are_still_grouped():
    net = Net()
    q, k, v = qkv(net, kv_heads=2)
    other = net.input("other", ["batch", 2, "keys", D])
    batch, length = net.size(q, 0), net.Add(net.size(other, 2), 1)
    wide = net.Expand(net.unsqueeze(k, 2), net.shape(batch, 2, 2, length, D))
    keys = net.Reshape(wide, net.shape(batch, H, length, D))
    model = net.model(net.attention(q, keys, net.repeat_heads(v, 2, 2)))
    feed = qkv_feed(kv_heads=2, keys=7) | {"other": normal(B, 2, 6, D)}
    assert "2 KV heads" in description(assert_fuses(model, feed))
