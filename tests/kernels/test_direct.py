"""Scores are weighed against an earlier maximum, which later keys may leave behind."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_pass.op import reference
from fusion_pass.op.attention import Attention, Operand, Term
from tests.kernels.harness import BF16, forced, is_cuda, loops_of, run_poisoned
from tests.support import normal

KEYS = 531
WEIGHTS = 2**-7  # bfloat16 holds every operand here, so only the weights are rounded


def check(isa, scores, queries=100, threads=1, size=1.0, factors=(1, 0.5, -1), **fields):
    """The rows have these scores times each of the factors in turn."""
    if is_cuda(isa):
        pytest.skip("it is about the limits of cpu/direct.h")
    query, key = np.zeros((1, 1, queries, 8), np.float32), np.zeros((1, 1, KEYS, 8), np.float32)
    query[..., 0], key[..., 0] = np.resize(factors, queries), scores.astype(BF16)
    value = (normal(1, 1, KEYS, 24) * size).astype(BF16).astype(np.float32)
    case = Attention(*map(Operand, (query, key, value)), **fields)
    want = reference.attend(case)
    for mode, bound in (("fp32", 3e-5), ("bf16", WEIGHTS)):
        with forced(isa, threads, loop="pairs" * ("pairs" in loops_of(isa))):
            got = run_poisoned(replace(case, precision=mode), want.shape)
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got, want, rtol=0, atol=bound * np.abs(value).max())


@pytest.mark.parametrize("rise", [5, 27, 30, 200, 5000])
@pytest.mark.parametrize("at", [0, 3, 101, 400, KEYS - 1])
def test_a_few_keys_that_stand_out(isa, at, rise):
    scores = normal(KEYS)
    scores[[at, at // 2]] = rise, rise - 1
    check(isa, scores)


@pytest.mark.parametrize("slope", [0.02, 0.3, 8])
@pytest.mark.parametrize(("queries", "threads"), [(17, 1), (40, 64), (133, 1)])
def test_scores_that_keep_rising_or_falling(isa, slope, queries, threads):
    check(isa, np.arange(KEYS) * slope, queries, threads)


@pytest.mark.parametrize("level", [-100, 900, 3e4, 1e20])
def test_scores_that_are_all_far_from_zero(isa, level):
    check(isa, level + 4 * normal(KEYS))


@pytest.mark.parametrize("size", [1e-30, 1e18, 1e33])
def test_a_weight_above_one_does_not_overflow_large_values(isa, size):
    check(isa, np.where(np.arange(KEYS) % 50 == 9, 25.0, 0), size=size)


def test_a_scale_near_the_largest_float(isa):
    check(isa, np.full(KEYS, -(2.0**-124)), factors=[1], scale=3e38)


@pytest.mark.parametrize("sink", [-np.inf, -60, -20, 0, 60])
@pytest.mark.parametrize("threads", [1, 64])
def test_a_sink_is_the_first_maximum(isa, sink, threads):
    check(isa, normal(KEYS), 40, threads, sinks=np.full((1, 1, 1), sink, np.float32))


@pytest.mark.parametrize("fill", [-np.inf, -10000.0, -20.0])
def test_masked_tiles_between_plain_ones(isa, fill):
    visible = (np.arange(KEYS) // 40 != 6) & (np.arange(KEYS) < KEYS - 3)
    check(isa, 6 * normal(KEYS), terms=(Term(mask=visible, fill=fill),))
