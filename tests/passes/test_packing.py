"""What is packed, what ends the region, and that the answers stay."""

import numpy as np
import pytest

import fusion_pass
from fusion_pass.passes.packing import plan
from models.encoder import WIDTH, Encoder
from models.net import MIN, Net
from tests.passes.support import (
    FEEDS,
    PADDINGS,
    checked,
    feed_of,
    notes,
    packed_sites,
    tokens_computed,
)
from tests.support import assert_close, command, normal, run

RIGHT = feed_of(PADDINGS["right"])
REAL = 14  # of its 27 tokens


def total(e, x):
    return e.net.ReduceSum(x, [1], keepdims=0)


def weights(e):
    return e.net.cast(e.net.unsqueeze(e.mask, 2))


def last(e):
    return e.net.Sub(total(e, e.mask), 1)


def masked_mean(e):
    wide = e.net.cast(e.net.Expand(e.net.unsqueeze(e.mask, 2), e.net.Shape(e.hidden)))
    return e.net.Div(total(e, e.net.Mul(e.hidden, wide)), e.net.Clip(total(e, wide), 1e-9))


def masked_maximum(e):
    wide = e.net.Expand(e.net.unsqueeze(e.mask, 2), e.net.Shape(e.hidden))
    return e.net.ReduceMax(e.net.Where(e.net.Equal(wide, 0), -99.0, e.hidden), axes=[1])


def last_of_flat(e):
    first = e.net.Mul(e.net.arange(e.ids, 0), e.net.size(e.ids, 1))
    return e.net.Gather(e.net.Flatten(e.hidden, axis=2), e.net.Add(first, e.net.Max(last(e), 0)))


def last_by_elements(e):
    indices = e.net.Expand(e.net.unsqueeze(last(e), 1, 2), [1, 1, WIDTH])
    return e.net.GatherElements(e.hidden, indices, axis=1)


# Each head, and how many of RIGHT's tokens it needs.
HEADS = {
    "masked mean": (masked_mean, REAL),
    "masked maximum": (masked_maximum, REAL),
    "mask times states": (
        lambda e: e.net.MatMul(e.net.Transpose(weights(e), perm=[0, 2, 1]), e.hidden),
        REAL,
    ),
    "the padding's sum": (lambda e: total(e, e.net.Mul(e.net.Sub(1.0, weights(e)), e.hidden)), 27),
    "first": (lambda e: e.net.Tanh(e.net.Gather(e.hidden, 0, axis=1)), REAL),
    "final": (lambda e: e.net.Gather(e.hidden, -1, axis=1), REAL + 2),
    "first two": (lambda e: e.net.Slice(e.hidden, [0], [2], [1]), REAL + 1),
    "last real, flat": (last_of_flat, REAL),
    "last real, by elements": (last_by_elements, REAL),
    "last real, by GatherND": (
        lambda e: e.net.GatherND(e.hidden, e.net.unsqueeze(last(e), 1), batch_dims=1),
        REAL,
    ),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_that_reads_some_tokens_packs_with_no_flag_and_agrees_everywhere(name, causal):
    e, (head, needed) = Encoder(causal=causal), HEADS[name]
    result = checked(e.net.model(head(e)))
    assert packed_sites(result) == 2
    # Under a band, a padded query may see only padding, so its whole sequence stays.
    assert tokens_computed(result.model, RIGHT) == needed or (causal and needed > REAL)


def test_an_empty_row_is_computed_only_if_it_is_read():
    feed = feed_of(PADDINGS["an empty row"])
    for name, needed in (("masked mean", 10), ("first", 19)):
        e = Encoder()
        assert (
            tokens_computed(fusion_pass.fuse(e.net.model(HEADS[name][0](e))).model, feed) == needed
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"opset": 11},
        {"opset": 21},
        {"fill": -1e4},
        {"sizes": (3, 9)},
        {"sizes": (1, "n")},
    ],
    ids=str,
)
def test_with_the_flag_the_outputs_keep_their_shapes_and_have_zeros_at_the_padding(options):
    e, sizes = Encoder(**options), options.get("sizes", "bn")
    feeds = [
        x
        for x in FEEDS
        if all(
            isinstance(a, str) or a == b for a, b in zip(sizes, x["input_ids"].shape, strict=True)
        )
    ]
    source = e.net.model(
        e.hidden, e.net.Gather(e.hidden, 0, axis=1), e.net.ArgMax(e.hidden, axis=2)
    )
    result = checked(source, feeds, unspecified_padding=True)
    assert packed_sites(result) == 2 and "zeros at the padded positions" in notes(result)
    assert list(result.model.graph.output) == list(source.graph.output)
    assert tokens_computed(result.model, feeds[0]) < feeds[0]["input_ids"].size


def test_inputs_that_broadcast_against_each_other_still_do():
    e = Encoder()
    feeds = [RIGHT | {name: RIGHT[name][1:2]} for name in RIGHT]
    assert packed_sites(checked(e.net.model(masked_mean(e)), feeds)) == 2


def test_without_the_flag_the_report_says_what_it_would_gain(tmp_path):
    e = Encoder()
    result = checked(source := e.net.model(e.hidden))
    assert not packed_sites(result)
    assert f'the output "{e.hidden}" has values at the padded positions' in notes(result)
    assert "with --unspecified-padding, 2 of 2 sites and 12 of 12 matrix products" in notes(result)
    (tmp_path / "a.onnx").write_bytes(source.SerializeToString())
    assert "with --unspecified-padding" in command("inspect", tmp_path / "a.onnx").output
    assert (
        "skip the padded" in command("inspect", tmp_path / "a.onnx", "--unspecified-padding").output
    )


def test_packing_can_be_turned_off():
    e = Encoder()
    assert tokens_computed(checked(e.net.model(masked_mean(e)), pack=False).model, RIGHT) == 27


@pytest.mark.parametrize("fill", [-1e4, -3.0])
def test_a_weak_fill_proves_nothing(fill):
    e = Encoder(fill=fill)
    result = checked(e.net.model(masked_mean(e)), tolerance=1e-3)
    assert not packed_sites(result) and "too weak" in notes(result)
    assert ("with --unspecified-padding" in notes(result)) == (fill < -9000)


def test_a_mask_that_is_not_just_zeros_and_ones_keeps_its_meaning():
    e = Encoder()
    feed = feed_of(["110200", "111000", "001021"])  # 2 makes a key outweigh the real ones
    assert packed_sites(checked(e.net.model(masked_mean(e)), [feed])) == 2


def test_a_padded_key_that_is_nearly_as_strong_as_its_rows_real_ones_keeps_its_weight():
    net = Net()
    x, bias = net.input("x", ["b", 1, 4, WIDTH]), net.input("bias", ["b", 1, 1, 4])
    source = net.model(net.attention(x, x, x, lambda s: net.Add(s, bias)))
    biases = np.float32([[0, 0, -2e4, -2e4], [-8999.5, -9000.5, -2e4, -2e4], [-2e4] * 4])
    feed = {"x": normal(3, 1, 4, WIDTH) / 8, "bias": biases.reshape(3, 1, 1, 4)}
    result = fusion_pass.fuse(source, verify=False, unspecified_padding=True)
    assert packed_sites(result) == 1
    (want,) = run(source, feed)
    assert_close(run(result.model, feed), [want * (biases > -9000)[:, None, :, None]], 2e-3)


@pytest.mark.parametrize(("dtype", "heads", "weak"), [(np.float32, 1, 0.4), (np.int64, 2, 0)])
def test_a_weak_real_key_keeps_no_padding_in_the_other_rows(dtype, heads, weak):
    net = Net()
    x, mask = net.input("x", ["b", 4, 2, WIDTH]), net.input("mask", ["b", heads, 1, 4], dtype)
    q, bias = net.Transpose(x, perm=[0, 2, 1, 3]), net.Mul(net.Sub(1.0, net.cast(mask)), -1e4)
    y = net.Transpose(net.attention(q, q, q, lambda s: net.Add(s, bias)), perm=[0, 2, 1, 3])
    feed = {"x": normal(3, 4, 2, WIDTH), "mask": np.tile(dtype([1, 1, 0, 0]), (3, heads, 1, 1))}
    feed["mask"][0, 0, 0, 1] = weak
    result = fusion_pass.fuse(net.model(y), verify=False, unspecified_padding=True)
    assert tokens_computed(result.model, feed) == 4 + 2 + 2


def test_a_position_that_is_chosen_by_the_states_themselves_ends_the_region():
    e = Encoder()
    best = e.net.ArgMax(e.net.Mul(e.hidden, weights(e)), axis=1)
    result = checked(e.net.model(e.net.GatherElements(e.hidden, best, axis=1)))
    assert not packed_sites(result) and "GatherElements" in notes(result)


def test_cross_attention_of_equal_lengths_is_not_taken_for_self_attention():
    e = Encoder(sizes=(3, 9))
    net = e.net
    states, other = net.unsqueeze(e.hidden, 1), net.input("other", [3, 1, 9, WIDTH])
    bias = net.Mul(net.Sub(1.0, net.cast(net.unsqueeze(e.mask, 1, 2))), MIN)
    source = net.model(net.attention(other, states, states, lambda s: net.Add(s, bias)))
    result = checked(
        source, [RIGHT | {"other": e.random(3, 1, 9, WIDTH)}], unspecified_padding=True
    )
    assert "zeros" not in notes(result) and "one set of tokens" in notes(result)


def convolved(e, x):
    moved = e.net.Conv(
        e.net.Transpose(x, perm=[0, 2, 1]), e.random(WIDTH, WIDTH, 3) / 9, pads=[1, 1]
    )
    return e.net.Transpose(moved, perm=[0, 2, 1])


def across(e, x):
    mixed = e.net.LogSoftmax(
        e.net.Reshape(x, e.net.shape(e.net.size(x, 0), WIDTH, e.net.size(x, 1))), axis=1
    )
    return e.net.Reshape(mixed, e.net.Shape(x))


MIXERS = {
    "Conv": convolved,
    "masked Conv": lambda e, x: e.net.Add(x, convolved(e, e.net.Mul(x, weights(e)))),
    "ReduceMean": lambda e, x: e.net.Sub(x, e.net.ReduceMean(x, axes=[1])),
    "mean of the batch": lambda e, x: e.net.Sub(x, e.net.ReduceMean(x, axes=[0])),
    "CumSum": lambda e, x: e.net.CumSum(x, 1, reverse=1),
    "Reshape": across,
    "Softmax": lambda e, x: e.net.Add(x, e.net.Softmax(x, axis=1)),
    "LayerNormalization": lambda e, x: e.net.LayerNormalization(x, np.ones(1, np.float32), axis=1),
    "Slice": lambda e, x: e.net.Slice(x, [-1], [-(2**62)], [1], [-1]),
    "by the length": lambda e, x: e.net.Div(x, e.net.cast(e.net.size(x, 1))),
    "plus the first": lambda e, x: e.net.Add(x, e.net.Slice(x, [0], [1], [1])),
    "MatMul": lambda e, x: e.net.MatMul(
        x, e.net.Tanh(e.net.MatMul(e.net.Transpose(x, perm=[0, 2, 1]), e.net.Mul(x, 0.01)))
    ),
}
PLACES = 17  # at which an Encoder calls its hook


def with_mixer(name, place, **options):
    places = iter(range(PLACES))
    return Encoder(
        between=lambda e, x: MIXERS[name](e, x) if next(places) == place else x, **options
    )


@pytest.mark.sampled(36)
@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("name", MIXERS)
def test_an_op_that_mixes_tokens_at_a_random_place_leaves_the_result_right(name, seed):
    rng = np.random.default_rng([seed, len(name)])
    causal, flag, is_fixed = rng.integers(2, size=3).astype(bool)
    sizes, feeds = ((3, 9), FEEDS[:6]) if is_fixed else (("batch", "length"), FEEDS)
    e = with_mixer(name, rng.integers(PLACES), causal=causal, sizes=sizes)
    result = checked(
        e.net.model(e.hidden if flag else masked_mean(e)), feeds, 2e-4, unspecified_padding=flag
    )
    assert packed_sites(result) == 2 or "computes the padded tokens, since" in notes(result)


@pytest.mark.parametrize("name", ["Conv", "ReduceMean", "CumSum", "Reshape"])
def test_the_layers_after_a_mixer_are_packed_and_the_report_names_it(name):
    e = with_mixer(name, 8)
    result = checked(e.net.model(e.hidden), tolerance=2e-4, unspecified_padding=True)
    assert [site.packed for site in result.report.sites if site.fused] == [False, True]
    assert f'since {name} "' in notes(result)


def test_verification_notices_a_token_that_is_wrongly_left_out(monkeypatch):
    monkeypatch.setattr(
        plan, "kept_tokens", lambda a, p, _, level, real=plan.kept_tokens: real(a, p, [], level)
    )
    e = Encoder()
    with pytest.raises(fusion_pass.MismatchError):
        fusion_pass.fuse(e.net.model(HEADS["first"][0](e)))


def test_a_bug_in_the_pass_costs_only_the_packing(monkeypatch):
    monkeypatch.setattr(plan, "kept_tokens", None)
    e = Encoder()
    result = fusion_pass.fuse(e.net.model(masked_mean(e)))
    assert (
        result.report.fused == 2 and not packed_sites(result) and "bug of its own" in notes(result)
    )


def test_a_packed_file_runs_in_openvino_and_is_left_alone_when_fused_again():
    e = Encoder(causal=True)
    source = e.net.model(masked_mean(e), HEADS["last real, flat"][0](e))
    packed = fusion_pass.fuse(source).model
    compiled = fusion_pass.compile_openvino(packed, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for feed in FEEDS:
        assert_close(compiled(feed).to_tuple(), run(source, feed))
    assert fusion_pass.fuse(packed).model == packed


def test_an_empty_batch_still_runs():
    e = Encoder()
    source, feed = e.net.model(e.hidden), {name: x[:0] for name, x in RIGHT.items()}
    assert run(source, feed)[0].shape == (0, 9, WIDTH)
    packed = fusion_pass.fuse(source, unspecified_padding=True).model
    assert run(packed, feed, optimize=True)[0].shape == (0, 9, WIDTH)


def one_layer(e, scores, queries=None):
    """One more attention on the encoder's states."""
    x, queries = (e.net.unsqueeze(own or e.hidden, 1) for own in (None, queries))
    return e.net.Squeeze(e.net.attention(queries, x, x, scores), [1])


def hiding(e, keep):
    return e.net.Where(e.net.unsqueeze(keep, 1, 2), 0.0, MIN)


def test_a_shared_position_embedding_does_not_make_two_sequences_one():
    e = Encoder(sizes=(1, 9))
    positions = e.net.Tanh(e.random(1, 9, WIDTH))
    queries, e.hidden = (
        e.net.Add(x, positions) for x in (e.net.input("x", [1, 9, WIDTH]), e.hidden)
    )
    source = e.net.model(
        one_layer(e, lambda s: e.net.Add(s, hiding(e, e.net.cast(e.mask, bool))), queries)
    )
    feed = feed_of(["111100000"]) | {"x": e.random(1, 9, WIDTH)}
    assert "zeros" not in notes(checked(source, [feed], 1e-4, unspecified_padding=True))


def test_a_floor_brings_back_a_key_that_two_masks_hide():
    e = Encoder()
    masks = hiding(e, e.net.cast(e.mask, bool)), hiding(e, e.net.Less(e.ids, 25))
    x = one_layer(e, lambda s: e.net.Max(e.net.Add(e.net.Add(s, masks[0]), masks[1]), MIN))
    assert packed_sites(checked(e.net.model(e.net.Gather(x, 0, axis=1)), tolerance=1e-4)) == 3


@pytest.mark.parametrize(
    "scores",
    [
        lambda e, s: e.net.Add(
            s, hiding(e, e.net.And(e.net.cast(e.mask, bool), e.net.Less(e.ids, 25)))
        ),
        lambda e, s: e.net.Add(
            e.net.Add(s, e.net.Mul(e.net.cast(e.net.arange(e.ids, 1)), -2048.0)),
            hiding(e, e.net.cast(e.mask, bool)),
        ),
        lambda e, s: e.net.Where(
            e.net.And(
                e.net.cast(e.net.unsqueeze(e.mask, 1, 2), bool),
                e.net.Less(e.net.unsqueeze(e.ids, 1, 3), 40),
            ),
            s,
            MIN,
        ),
    ],
    ids=["a mask for more keys", "a steep position bias", "a mask for some real queries"],
)
def test_a_last_layer_that_hides_more_does_not_make_real_tokens_padding(scores):
    e = Encoder()
    source = e.net.model(one_layer(e, lambda s: scores(e, s)))
    assert packed_sites(checked(source, tolerance=2e-3, unspecified_padding=True)) == 3


def test_sizes_that_a_reshape_takes_from_the_mask_are_checked_in_each_run():
    places = iter(range(PLACES))

    def by_the_mask(e, x):
        is_projection = next(places) in (1, 2, 3)
        return (
            e.net.Reshape(x, e.net.shape(e.net.size(e.mask, 0), -1, WIDTH)) if is_projection else x
        )

    e = Encoder(between=by_the_mask)
    result = checked(e.net.model(masked_mean(e)))
    assert packed_sites(result) == 2 and "agree in batch and length" in notes(result)
    with pytest.raises(Exception, match="the_inputs_must_agree_in_batch_and_length"):
        run(result.model, feed_of(["1"]) | {"attention_mask": np.ones((3, 1), np.int64)})
