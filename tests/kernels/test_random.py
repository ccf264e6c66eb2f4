"""Each seed is a test of its own, since on a GPU nearly every one compiles a variant."""

import pytest

from fusion_pass.op.precision import BOUNDS
from tests.kernels.cases import random_attention
from tests.kernels.harness import assert_matches_reference, is_cuda, loops_of


def check(isa, seed, *options, **more):
    case = random_attention(seed, *options, **more)
    loop = "pairs" * ("pairs" in loops_of(isa))
    assert_matches_reference(case, isa, threads=(1, 2, 64)[seed % 3], tf32=seed % 5 < 2, loop=loop)


@pytest.mark.parametrize("seed", range(400))
@pytest.mark.sampled(400)
def test_every_feature_matches_the_reference(isa, seed):
    check(isa, seed)


@pytest.mark.parametrize("seed", range(400, 500))
@pytest.mark.parametrize("precision", ["fast", "bf16", "fp16"])
@pytest.mark.sampled(300)
def test_every_feature_stays_within_each_modes_bound(isa, precision, seed):
    check(isa, seed, precision)


@pytest.mark.parametrize("seed", range(128))
@pytest.mark.sampled(120)
def test_every_feature_holds_across_many_tiles(isa, seed):
    if seed >= 8 and not is_cuda(isa):
        pytest.skip("the reference is slow, and smaller calls already span the CPU's tiles")
    check(isa, seed, list(BOUNDS)[seed % len(BOUNDS)], large=True)
