import itertools

import numpy as np
import pytest

from fusion_pass.op import reference
from fusion_pass.op.attention import Action, Attention, Layout, Operand, Term
from fusion_pass.op.precision import BOUNDS
from models.net import MIN
from tests.kernels.harness import BF16, assert_matches_reference, forced, is_cuda, run_poisoned
from tests.support import normal, qkv_feed


def attention(feed, *terms, **fields):
    return Attention(*(Operand(feed[name]) for name in "qkv"), terms=terms, **fields)


@pytest.mark.parametrize("size", [1, 40, 72, 80, 256, 512])
@pytest.mark.parametrize("queries", [1, 37])
def test_any_head_size_runs_with_a_value_size_of_its_own(isa, size, queries):
    feed = qkv_feed(queries=queries, keys=50, size=size) | {"v": normal(2, 4, 50, size + 3)}
    assert_matches_reference(attention(feed, scale=size**-0.5), isa)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_tensors_run(isa, empty):
    feed = qkv_feed(**{empty: 0})
    mask = np.ones((len(feed["k"]), 1, 1, feed["k"].shape[2]), bool)
    assert not assert_matches_reference(
        attention(feed, Term(mask=mask, right=0, fill=MIN)), isa
    ).any()


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize("visible", [0, 1024])
@pytest.mark.parametrize("fill", [-np.inf, MIN, -10000.0])
def test_a_lone_visible_key_gives_its_value_however_keys_are_split(isa, threads, visible, fill):
    feed = qkv_feed(batch=1, heads=1, kv_heads=1, queries=1, keys=1025, size=256)
    if is_cuda(isa):  # whose full float32 carries 22 bits
        feed["v"] = (feed["v"].view(np.uint32) & ~np.uint32(3)).view(np.float32)
    term = Term(mask=np.arange(1025) == visible, fill=fill)
    got = assert_matches_reference(attention(feed, term, scale=0.06), isa, threads)
    np.testing.assert_array_equal(got[0, 0, 0], feed["v"][0, 0, visible])


@pytest.mark.parametrize("queries", [1, 40])
def test_a_masked_key_whose_score_outweighs_its_fill_is_not_skipped(isa, queries):
    feed = qkv_feed(batch=1, queries=queries, keys=600)
    feed["q"] = np.abs(feed["q"]) + 1
    feed["k"][:, :, 590] = 5000
    got = assert_matches_reference(
        attention(feed, Term(mask=np.arange(600) < 20, fill=-10000.0)), isa
    )
    np.testing.assert_allclose(got[0, :, 0], feed["v"][0, :, 590], atol=1e-6)


@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("hiding", ["padding", "causal", "alibi"])
def test_16_bit_keys_that_look_hidden_count_if_their_scores_are_large(isa, threads, hiding):
    feed = qkv_feed(batch=2, heads=2, kv_heads=1, queries=300, keys=1500, size=64, dtype=np.float16)
    feed["q"] = np.abs(feed["q"]) + 1
    term, key, size = {
        "padding": (Term(mask=np.arange(1500) < 1100, fill=-10000.0), 1400, 5000),
        "causal": (Term(right=0, from_end=True, fill=-10000.0), 1499, 5000),
        "alibi": (Term(slopes=np.float32([0.5]), right=0, from_end=True, fill=MIN), 3, 200),
    }[hiding]
    feed["k"][0, :, key] = size
    got = assert_matches_reference(attention(feed, term, scale=0.125), isa, threads)
    np.testing.assert_array_equal(got[0, 0], np.tile(feed["v"][0, 0, key], (300, 1)))


@pytest.mark.parametrize("queries", [4, 130])
def test_a_mostly_empty_static_cache_whose_band_ends_across_a_tile(isa, queries):
    feed = qkv_feed(1, 2, 1, queries, keys=4096, size=64, dtype=np.float16)
    term = Term(offset=np.array([254]), right=0, fill=MIN)
    assert_matches_reference(attention(feed, term, scale=0.125), isa, threads=64)


@pytest.mark.parametrize("batch", [7, 40])
def test_a_batch_of_many_lengths_in_no_order(isa, batch):
    feed = qkv_feed(batch, 1, 1, queries=200, keys=300, size=32, dtype=np.float16)
    lengths = np.random.default_rng(0).integers(1, 300, (batch, 1, 1, 1))
    term = Term(bias=np.where(np.arange(300) < lengths, 0, -65504).astype(np.float16))
    assert_matches_reference(attention(feed, term, scale=0.18), isa)


def test_a_nan_bias_does_not_hide_its_key(isa):
    feed, bias = qkv_feed(queries=40, keys=1025), np.zeros(1025, np.float32)
    bias[-1] = np.nan
    with forced(isa, threads=1):
        assert np.isnan(run_poisoned(attention(feed, Term(bias=bias)), feed["q"].shape)).all()


def test_hidden_tiles_are_never_read(isa):
    feed = qkv_feed(queries=40, keys=600)
    term = Term(bias=np.where(np.arange(600) < 100, 0, MIN).astype(np.float32))
    want = reference.attend(attention(feed, term))
    unread = 128 if is_cuda(isa) else 100  # a GPU reads whole tiles
    feed["k"][:, :, unread:] = feed["v"][:, :, unread:] = np.nan
    with forced(isa):
        np.testing.assert_allclose(run_poisoned(attention(feed, term), want.shape), want, atol=1e-5)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_a_visible_key_spreads_unless_the_source_guards_against_it(isa, precision, queries):
    feed = qkv_feed(queries=queries, keys=300)
    feed["k"][0, 1, 17, 3] = np.nan
    with forced(isa):
        bare, guarded = (
            run_poisoned(attention(feed, nan_guard=guard, precision=precision), feed["q"].shape)
            for guard in (False, True)
        )
    assert np.isnan(bare[0, 1]).all() and np.isfinite(bare[1]).all()
    np.testing.assert_array_equal(guarded, np.nan_to_num(bare))


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BF16])
def test_every_finite_16_bit_value_passes_through_unchanged(isa, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        size = np.abs(values.astype(np.float32))
        values = np.where(np.isfinite(size) & (size > 1e-37), values, values[0]).reshape(
            1, 512, 1, 128
        )
    zeros = np.zeros_like(values)
    with forced(isa):
        got = run_poisoned(attention({"q": zeros, "k": zeros, "v": values}), values.shape)
    np.testing.assert_array_equal(got.view(np.uint16), values.view(np.uint16))


def test_extreme_offsets_do_not_overflow(isa):
    feed = qkv_feed()
    offset = np.array([np.iinfo(np.int64).max, np.iinfo(np.int64).min]).reshape(2, 1, 1, 1)
    term = Term(offset=offset, right=0, action=Action.REPLACE, fill=-np.inf)
    with forced(isa):
        got = run_poisoned(attention(feed, term), feed["q"].shape)
    np.testing.assert_allclose(got[0], reference.attend(attention(feed))[0], atol=1e-5)
    assert not got[1].any()


def test_alibi_over_4096_keys_in_bf16(isa):
    feed = qkv_feed(batch=1, heads=6, kv_heads=6, queries=33, keys=4096, dtype=BF16)
    slopes = (2.0 ** -np.arange(1, 7, dtype=np.float32)).reshape(6, 1, 1)
    term = Term(slopes=slopes, right=0, from_end=True, fill=-np.inf)
    assert_matches_reference(attention(feed, term, scale=0.35), isa)


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float16), BF16])
@pytest.mark.parametrize("order", ["bhsd", "bshd"])
@pytest.mark.parametrize(("group", "keys"), [(1, 9), (2, 2057), (4, 1040), (7, 1101)])
def test_decoding_reads_every_key_once_in_any_type_and_layout(isa, dtype, order, group, keys):
    feed, layout = qkv_feed(1, 2 * group, 2, 1, keys, size=48, dtype=dtype), Layout(order)
    operands = (Operand(reference.stored(feed[name], layout), layout) for name in "qkv")
    assert_matches_reference(Attention(*operands, scale=0.3), isa, threads=1)


@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("left_over", [1, 3, 5, 6, 7, 12, 13])
def test_a_few_rows_after_the_last_whole_strip(isa, threads, left_over):
    feed = qkv_feed(1, 1, 1, queries=64 + left_over, keys=600, size=32)
    term = Term(right=0, from_end=True, fill=MIN)
    assert_matches_reference(attention(feed, term, scale=0.18), isa, threads)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("band", [{"right": 0}, {"absolute": True, "offset": np.array([-250])}])
def test_alibi_leaves_out_only_weights_that_underflow(isa, precision, queries, band):
    """V is the identity, so the output is the weights, and even the least of them shows."""
    if is_cuda(isa):
        pytest.skip("the tensor cores' operands have less range")
    feed = qkv_feed(1, 2, 1, queries, keys=512, size=16)
    feed["v"] = np.eye(512, dtype=np.float32)[None, None]
    slopes = np.float32([0.7, 0.4]).reshape(2, 1, 1) * (-1 if "absolute" in band else 1)
    term = Term(slopes=slopes, from_end=True, fill=-np.inf, **band)
    case = attention(feed, term, scale=0.25, precision=precision)
    want = reference.attend(case)
    with forced(isa, threads=1):
        got = run_poisoned(case, want.shape)
    assert (want < 1e-50).any()
    np.testing.assert_allclose(got, want, rtol=0.05 if precision == "bf16" else 1e-4, atol=2e-38)


@pytest.mark.parametrize("slope", [-np.inf, np.inf, np.nan])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_slope_that_is_not_finite_spoils_only_its_own_head(isa, slope, queries):
    if is_cuda(isa):
        pytest.skip("it is about the CPU's bound on a strip of several heads")
    feed, slopes = qkv_feed(1, 2, 1, queries, keys=200), np.float32([slope, -2]).reshape(2, 1, 1)
    term = Term(slopes=slopes, absolute=True, offset=np.array([90]))
    case = attention(feed, term, scale=0.25, sinks=np.zeros((2, 1, 1), np.float32))
    with np.errstate(invalid="ignore"):
        want = reference.attend(case)
    with forced(isa):
        np.testing.assert_allclose(run_poisoned(case, want.shape), want, atol=1e-5)


@pytest.mark.parametrize("precision", BOUNDS)
def test_every_mode_with_every_valid_length_padding_side_and_causality(isa, precision):
    length = 37
    feed = qkv_feed(batch=4, queries=length, keys=length)
    valid = np.arange(length) < np.array([0, 1, length - 1, length]).reshape(4, 1, 1, 1)
    for mask, right, fill in itertools.product(
        (valid, valid[..., ::-1]), (None, 0), (MIN, -np.inf)
    ):
        term = Term(mask=mask, right=right, fill=fill)
        assert_matches_reference(attention(feed, term, scale=0.35, precision=precision), isa)


def test_results_do_not_depend_on_which_thread_gets_which_task(isa):
    case = attention(
        qkv_feed(batch=1, heads=2, kv_heads=1, queries=3, keys=4000, size=64), scale=0.1
    )
    first, *others = (assert_matches_reference(case, isa, threads=16) for _ in range(5))
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(("queries", "keys"), [(1, 37), (1, 1000), (3, 700)])
def test_decoding_takes_heads_that_share_their_rows_together(isa, threads, queries, keys):
    rng, layout = np.random.default_rng(keys), Layout("bshd")
    q, k, v = (
        Operand(rng.standard_normal((2, n, heads, 32), np.float32), layout)
        for n, heads in ((queries, 6), (keys, 3), (keys, 3))
    )
    # Each head sees other keys, so that they skip different tiles.
    mask = np.arange(keys) < rng.integers(0, keys, (2, 3, 1, 1)).repeat(2, axis=1)
    terms = (Term(mask=mask, fill=-10000.0),)
    assert_matches_reference(Attention(q, k, v, scale=0.2, terms=terms), isa, threads)
