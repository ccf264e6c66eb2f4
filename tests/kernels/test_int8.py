"""The mode `int8` on each loop that may run it, and the choice among the loops."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_pass.kernels.library import loop_for
from fusion_pass.op import reference
from fusion_pass.op.attention import Action, Attention, Operand, Term
from tests.kernels.cases import random_attention, random_indexed, random_packed
from tests.kernels.harness import (
    assert_matches_reference,
    forced,
    is_cuda,
    loops_of,
    run_poisoned,
)
from tests.support import normal


def integer_loops(isa):
    if is_cuda(isa):
        pytest.skip("CUDA takes integers only for long rows, which cuda/test_tiles.py has")
    return [loop for loop in loops_of(isa) if loop not in ("floats", "pairs")]


def plain(size=64, keys=300, **changes):
    """Each keyword q, k or v names a function that changes that matrix in place."""
    rows = {"q": 130, "k": keys, "v": keys}
    matrices = {x: normal(1, 2, n, size, seed=ord(x)).copy() for x, n in rows.items()}
    for name in matrices.keys() & changes.keys():
        changes.pop(name)(matrices[name])
    fields = {"scale": size**-0.5, "precision": "int8"} | changes
    return Attention(*map(Operand, matrices.values()), **fields)


def relative_errors(case, isa):
    """The root of the mean square, for each loop. The bound itself is far looser."""
    with np.errstate(all="ignore"):
        want = reference.attend(case)
    for loop in integer_loops(isa):
        with forced(isa, loop=loop):
            got = run_poisoned(case, want.shape).astype(np.float64)
        finite = np.isfinite(want)
        assert np.array_equal(np.isfinite(got), finite)
        yield np.linalg.norm((got - want)[finite]) / max(np.linalg.norm(want[finite]), 1e-30)


def put(index, value):
    return lambda x: x.__setitem__((0, slice(None), *index), value)


def scaled(index, factor):
    return lambda x: put(index, x[0, :, *index] * factor)(x)


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.parametrize("make", [random_attention, random_indexed, random_packed])
@pytest.mark.sampled(240)
def test_every_feature_stays_within_the_bound(isa, make, seed):
    case = make(seed)
    case = replace(case, precision="int8", scale=0.15)
    for loop in integer_loops(isa):
        with forced(isa, (1, 2, 64)[seed % 3], loop=loop):
            want = reference.attend(case)
            got = run_poisoned(case, want.shape).astype(np.float64)
        np.testing.assert_allclose(got, want, rtol=0, atol=0.1)
        assert np.abs(got - want).sum() <= 0.02 * np.abs(want).sum() + 1e-6


@pytest.mark.parametrize("size", [17, 32, 64, 80, 128, 260])
def test_it_really_rounds_and_by_about_a_hundredth(isa, size):
    case = plain(size)
    for loop in loops_of(isa):
        assert_matches_reference(case, isa, loop=loop)
    assert all(1e-5 < error < 0.015 for error in relative_errors(case, isa))


EVERY = slice(None)
OUTLIERS = {
    "an offset in a channel of K": ({"k": lambda x: put((EVERY, 5), x[0, ..., 5] + 300)(x)}, 0.015),
    "a wide channel of K": ({"k": scaled((EVERY, 5), 8)}, 0.04),
    "a wide channel of Q": ({"q": scaled((EVERY, 5), 8)}, 0.04),
    "a wide channel of V": ({"v": scaled((EVERY, 5), 1e3)}, 0.015),
    "a token of Q": ({"q": scaled((7,), 5)}, 0.03),
    "a token of K": ({"k": scaled((7,), 30)}, 0.03),
    "a token of V": ({"v": scaled((7,), 1e3)}, 0.015),
    "tiny numbers": ({"v": scaled((), 1e-25), "k": scaled((), 1e-25), "scale": 1e24}, 0.015),
    "huge numbers": ({"v": scaled((), 1e25), "k": scaled((), 1e25), "scale": 1e-26}, 0.015),
}


@pytest.mark.parametrize("name", OUTLIERS)
def test_outliers(isa, name):
    changes, most = OUTLIERS[name]
    case = plain(**changes)
    for loop in loops_of(isa):
        assert_matches_reference(case, isa, loop=loop)
    assert max(relative_errors(case, isa)) < most


def test_a_huge_query_does_not_coarsen_the_others(isa):
    for loop in integer_loops(isa):
        with forced(isa, loop=loop):
            usual, beside = (
                run_poisoned(case, (1, 2, 130, 64))
                for case in (plain(), plain(q=scaled((7,), 1e4)))
            )
        np.testing.assert_allclose(beside[:, :, 8:], usual[:, :, 8:], atol=2e-3)


@pytest.mark.parametrize("junk", [1e4, 1e30])
def test_what_masked_keys_hold_does_not_coarsen_the_others(isa, junk):
    mask = np.arange(300) % 3 > 0
    term = Term(mask=mask, action=Action.REPLACE, fill=-np.inf)
    case = plain(k=put((~mask,), junk), v=put((~mask,), junk), terms=(term,))
    assert max(relative_errors(case, isa)) < 0.015


@pytest.mark.parametrize("matrix", "qkv")
def test_nan_spreads_as_it_does_in_floats(isa, matrix):
    case = plain(**{matrix: lambda x: x.__setitem__((0, 1, 7, 3), np.nan)})
    assert max(relative_errors(case, isa)) < 0.015


def test_faint_weights_beside_a_sink_still_count(isa):
    """One key has half the weight, and 4,000 share the rest."""
    bias = np.where(np.arange(4001) == 0, np.log(4000), 0).astype(np.float32)
    case = plain(keys=4001, v=put((slice(1, None),), 1), scale=1e-3, terms=(Term(bias=bias),))
    assert max(relative_errors(case, isa)) < 0.012


def test_whole_numbers_are_not_rounded_again(isa):
    if is_cuda(isa):
        pytest.skip("it is about the CPU's loops")

    def whole(x):
        np.round(x * 20, out=x)

    assert max(relative_errors(plain(q=whole, k=whole, scale=3e-4), isa)) < 3e-3


@pytest.mark.parametrize(
    ("seconds", "bf16", "int8"),
    [
        ({"floats": 10, "pairs": 5.5, "words": 8, "bytes": 4.5}, "pairs", "bytes"),
        ({"floats": 10, "pairs": 17, "words": 9.5, "bytes": 5}, "floats", "bytes"),
        ({"floats": 10, "pairs": 4, "words": 8, "bytes": 5}, "pairs", "pairs"),
        ({"floats": 10, "words": 6}, "floats", "words"),
        ({"floats": 10, "pairs": 9.6, "words": 9.5}, "floats", "floats"),
    ],
)
def test_each_mode_takes_the_loop_that_is_clearly_fastest_within_its_bound(seconds, bf16, int8):
    chosen = [loop_for(mode, seconds) for mode in ("fp32", "fast", "fp16", "bf16", "int8")]
    assert chosen == ["floats", "floats", "floats", bf16, int8]


def test_a_loop_that_cannot_run_is_an_error():
    with forced(loop="nibbles"), pytest.raises(Exception, match="must be one of: floats"):
        run_poisoned(plain(), (1, 2, 130, 64))
