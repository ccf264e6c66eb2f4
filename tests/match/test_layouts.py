import numpy as np

from models.net import MIN, Net
from tests.support import (
    SK,
    SQ,
    B,
    D,
    H,
    assert_fuses,
    description,
    is_linear,
    normal,
    op_counts,
    qkv,
    qkv_feed,
)


def test_heads_folded_into_the_batch_are_read_in_place():
    net = Net()
    feed = {"q": normal(B, SQ, H * D), "k": normal(B, SK, H * D), "v": normal(B, SK, H * D, seed=1)}

    def folded(name, length):
        x = net.Reshape(net.input(name, ["batch", length, H * D]), [0, 0, H, D])
        return net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), net.shape(-1, net.size(name, 1), D))

    q, k, v = folded("q", "queries"), folded("k", "keys"), folded("v", "keys")
    y = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)
    y = net.Transpose(net.Reshape(y, net.shape(-1, H, net.size("q", 1), D)), perm=[0, 2, 1, 3])
    result = assert_fuses(net.model(net.Reshape(y, [0, 0, H * D])), feed)
    assert op_counts(result.model) == {"SDPA": 1}


def test_a_group_of_heads_folded_into_the_rows_keeps_its_causal_mask_linear():
    net = Net()
    q = net.input("q", ["batch", "queries", H * D])
    k, v = (net.input(name, ["batch", "keys", D]) for name in "kv")
    batch, queries, keys = net.size(q, 0), net.size(q, 1), net.size(k, 1)
    scores = net.MatMul(net.Reshape(q, [0, -1, D]), net.Transpose(k, perm=[0, 2, 1]))
    keep = net.LessOrEqual(net.arange(k, 1), net.unsqueeze(net.arange(q, 1), 1, 2))
    p = net.Softmax(net.Where(keep, net.Reshape(scores, net.shape(batch, queries, H, keys)), MIN))
    y = net.Reshape(net.MatMul(net.Reshape(p, net.shape(batch, -1, keys)), v), [0, -1, H * D])
    feed = {"q": normal(B, 11, H * D), "k": normal(B, 11, D), "v": normal(B, 11, D, seed=1)}
    result = assert_fuses(net.model(y), feed)
    assert description(result) == "4 heads of 8, 1 KV head, causal"
    assert is_linear(result.model, feed, 11)


def test_channels_first_attention_with_the_probabilities_on_the_right():
    net = Net()
    q, k, v = (net.input(name, ["batch", D, "pixels"]) for name in "qkv")
    p = net.Softmax(net.MatMul(net.Transpose(k, perm=[0, 2, 1]), q), axis=1)
    assert_fuses(
        net.model(net.MatMul(v, p)), {name: normal(B, D, SK, seed=ord(name)) for name in "qkv"}
    )


def test_a_softmax_over_scores_flattened_to_a_matrix():
    net = Net(11)
    q, k, v = qkv(net)
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))
    p = net.Reshape(net.Softmax(net.Flatten(scores, axis=3), axis=1), net.Shape(scores))
    assert op_counts(assert_fuses(net.model(net.MatMul(p, v)), qkv_feed()).model) == {"SDPA": 1}


def test_windows_take_their_own_mask_and_share_their_bias():
    net, windows = Net(), 3
    q, k, v = (net.input(name, ["windows", H, SK, D]) for name in "qkv")

    def scores(s):
        s = net.Reshape(net.Add(s, normal(H, SK, SK)), [-1, windows, H, SK, SK])
        return net.Reshape(net.Add(s, normal(1, windows, 1, SK, SK)), [-1, H, SK, SK])

    assert_fuses(net.model(net.attention(q, k, v, scores)), qkv_feed(batch=2 * windows, queries=SK))


def test_operands_may_broadcast_over_the_batch_and_the_heads():
    net = Net()
    feed = {"q": normal(1, 1, SQ, D), "k": normal(B, H, SK, D), "v": normal(1, H, SK, D)}
    assert_fuses(
        net.model(net.attention(*(net.input(name, x.shape) for name, x in feed.items()))), feed
    )


def test_learned_queries_that_are_expanded_over_the_batch():
    net = Net()
    k, v = (net.input(name, ["batch", H, "keys", D]) for name in "kv")
    q = net.Expand(normal(1, H, SQ, D), net.shape(net.size(k, 0), 1, 1, 1))
    feed = qkv_feed()
    del feed["q"]
    assert_fuses(net.model(net.attention(q, k, v)), feed)


def test_one_attention_may_feed_the_next_through_transposes_alone():
    net = Net()
    q, k, v = qkv(net)
    swap = {"perm": [0, 2, 1, 3]}
    first = net.Transpose(net.attention(q, k, v), **swap)
    result = assert_fuses(
        net.model(net.attention(net.Transpose(first, **swap), k, v)), qkv_feed(), sites=2
    )
    assert op_counts(result.model) == {"SDPA": 2}


def test_a_shape_that_only_the_run_knows_stays_outside_the_op():
    net = Net()
    shape = net.input("shape", [4], np.int64)
    q, k, v = (net.Reshape(net.input(name, ["count"]), shape) for name in "qkv")
    model = net.model(net.Reshape(net.attention(q, k, v), net.input("final", [2], np.int64)))
    feed = {name: x.ravel() for name, x in qkv_feed(queries=SK).items()}
    assert_fuses(model, feed | {"shape": np.array([B, -1, SK, D]), "final": np.array([-1, D])})
