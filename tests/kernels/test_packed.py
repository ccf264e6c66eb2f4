"""Packed tokens, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_pass.op import reference
from fusion_pass.op.attention import Attention, Layout, Operand, Term
from tests.kernels.cases import random_packed
from tests.kernels.harness import BoundOp, error_bound, forced, is_cuda, run_poisoned
from tests.support import normal


@pytest.mark.sampled(4)
@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_packed_calls_match_the_reference(isa, first):
    for seed in range(first, first + (4 if is_cuda(isa) else 20)):
        attention = random_packed(seed)
        want, (plain, _) = reference.attend(attention), reference.after_step(attention)
        with forced(isa, 1 + seed % 5):
            got = run_poisoned(attention, want.shape).astype(np.float64)
        dtype = attention.query.tensor.dtype
        like = replace(plain, query=Operand(plain.query.tensor.astype(dtype)))
        if is_cuda(isa):  # it rounds what it rotates to the query's type
            like = replace(like, precision={2: "bf16", 4: "fp32"}[dtype.itemsize])
        bound = 2 * error_bound(like, isa)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False, err_msg=seed)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_packed_tokens_may_have_one_tensor_for_q_k_and_v(isa, kv_heads):
    present = np.arange(200) < np.reshape([200, 3, 131], (3, 1, 1, 1))
    total = 4 + 2 * kv_heads
    joined = normal(1, int(present.sum()), total * 64, dtype=np.float16)
    parts = (0, 4), (4, kv_heads), (4 + kv_heads, kv_heads)
    attention = Attention(
        *(Operand(joined, Layout("bshd", total, *part)) for part in parts),
        scale=0.125,
        slots=np.where(present, present.cumsum().reshape(present.shape) - 1, -1),
    )
    want = reference.attend(attention)
    with forced(isa, 2):
        got = run_poisoned(attention, want.shape)
    np.testing.assert_allclose(got, want, rtol=0, atol=5e-3, equal_nan=False)


def packed(slots, **changes):
    matrices = (Operand(normal(1, 2, 4, 8, seed=seed)) for seed in range(3))
    return replace(Attention(*matrices, slots=np.array(slots)[:, None, None]), **changes)


def test_a_window_counts_the_holes():
    """The first two tokens are neighbours in the tensors, but too far apart to see each other."""
    attention = packed([[0, -1, 1], [2, 3, -1]], terms=(Term(left=1, right=1, fill=-np.inf),))
    got = run_poisoned(attention, (1, 2, 4, 8))
    np.testing.assert_allclose(got[:, :, :2], attention.value.tensor[:, :, :2], rtol=1e-6)
    assert not np.allclose(got[:, :, 2:], attention.value.tensor[:, :, 2:], atol=1e-2)


@pytest.mark.parametrize(
    ("attention", "message"),
    [
        (packed([[0, 2, 1], [3, -1, -1]]), "in sequence 0, a slot is 2 where 1 or -1 would fit"),
        (packed([[0, 1, 2], [-2, 3, -1]]), "in sequence 1, a slot is -2"),
        (packed([[0, 1, 2], [3, 4, -1]]), "the slots name 5 tokens, but there are 4"),
        (packed([[0, 1, 2], [-1, -1, -1]]), "the slots name 3 tokens, but there are 4"),
        (packed([[0, 1, 2]]), "slots .* has no room for 4 tokens"),
        (packed([[0, 1, 2, 3]], key=Operand(normal(2, 2, 4, 8))), "key .* has 2 batch entries"),
        (packed([[0, 1, 2, 3, -1]], terms=(Term(bias=normal(4)),)), "has 4 columns where 5"),
        (packed([[0, 1, 2, 3]], terms=(Term(),) * 8), "counts as a term"),
    ],
)
def test_slots_that_do_not_fit_are_named(attention, message):
    with pytest.raises(Exception, match=message):
        BoundOp(attention, [(1, 2, 4, 8)]).run()
