import pytest
from hypothesis import given, settings

from tests.kernels.cases import random_attention, seeds, thread_counts
from tests.kernels.harness import assert_matches_reference


@settings(max_examples=400)
@given(seeds, thread_counts)
def test_every_feature_matches_the_reference(isa, seed, threads):
    assert_matches_reference(random_attention(seed), isa, threads)


@pytest.mark.parametrize("precision", ["fast", "bf16", "fp16"])
@settings(max_examples=100)
@given(seeds, thread_counts)
def test_every_feature_stays_within_each_modes_bound(isa, precision, seed, threads):
    assert_matches_reference(random_attention(seed, precision), isa, threads)
