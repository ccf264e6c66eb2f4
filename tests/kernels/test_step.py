"""The cache, the rotation and packed matrices, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_pass.op import reference
from fusion_pass.op.attention import Attention, Layout, Operand, Term
from tests.kernels.cases import random_step
from tests.kernels.harness import OUTPUT_ROUNDING, BoundOp, error_bound, forced, is_cuda
from tests.support import normal


def assert_step_matches(attention, isa, threads, *, shared):
    plain, presents = reference.after_step(attention)
    shapes = [x.shape for x in (reference.attend(plain), *presents)]
    with forced(isa, threads):
        got = BoundOp(attention, shapes, shared=shared).run()
    dtype = attention.query.tensor.dtype
    for name, want in zip(attention.outputs[1:], presents, strict=True):
        rounding = 2 * (OUTPUT_ROUNDING.get(want.dtype, 0) + 2**-22) * 8
        ours, theirs = (x.astype(np.float64) for x in (got[name], want))
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=1 if want.dtype == np.int8 else rounding
        )
        assert want.dtype != np.int8 or (ours != theirs).sum() <= 2 + ours.size // 1000
    if presents:  # a tie may round either way, so the attention is judged on the kernel's own cache
        none = Operand(np.zeros((*plain.key.tensor.shape[:2], 0, plain.key.tensor.shape[3])))
        keys = np.ones(plain.key.tensor.shape[2], bool)
        spelled = reference.without_last(attention, plain.query.tensor.shape[2])
        own = replace(spelled, key=none, value=none, extent=keys, starts=None, clears=False)
        plain, _ = reference.after_step(
            replace(own, past_key=got["present_key"], past_value=got["present_value"])
        )
    # CUDA rounds what it rotates or converts to the query's type.
    like = replace(plain, query=Operand(plain.query.tensor.astype(dtype)))
    like = (
        replace(like, precision={"float32": "fp32", "float16": "fp16"}.get(dtype.name, "bf16"))
        if is_cuda(isa) and like.precision != "int8"
        else like
    )
    np.testing.assert_allclose(
        got["output"].astype(np.float64),
        reference.attend(plain),
        rtol=0,
        atol=2 * error_bound(like, isa),
        equal_nan=False,
    )


@pytest.mark.sampled(6)
@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_steps_match_the_reference_apart_and_in_place(isa, first):
    for seed in range(first, first + (4 if is_cuda(isa) else 20)):
        attention = random_step(seed)
        assert_step_matches(attention, isa, 1 + seed % 5, shared=False)
        _, presents = reference.after_step(attention)
        if presents and presents[0].shape == attention.past_key.shape:
            assert_step_matches(replace(attention, clears=False), isa, 3, shared=True)


def step(**changes):
    """Two sequences of 4 and 2 tokens get two more each, in a cache with room for 8."""
    integers = {"starts": [4, 2], "lengths": [6, 4], "positions": [[4, 5], [2, 3]]} | changes
    numbers = {name: np.reshape(x, (2, 1, -1, 1)) for name, x in integers.items() if name != "keys"}
    return Attention(
        *(Operand(normal(2, heads, 2, 16, seed=heads + i)) for i, heads in enumerate((4, 2, 2))),
        rotated=16,
        cos=normal(7, 8),
        sin=normal(7, 8, seed=1),
        past_key=normal(2, 2, 8, 16),
        past_value=normal(2, 2, 8, 16, seed=1),
        extent=np.ones(changes.get("keys", 6), bool),
        clears=True,
        **numbers,
    )


SHAPES = [(2, 4, 2, 16), (2, 2, 8, 16), (2, 2, 8, 16)]


def test_last_stands_for_the_starts_the_lengths_the_positions_and_the_offset(isa):
    causal = Term(right=0, fill=-np.inf)
    long = replace(step(), terms=(replace(causal, offset=step().starts),))
    counts = dict.fromkeys(("starts", "lengths", "positions"))
    terms = (replace(causal, from_end=True),)
    short = replace(
        long, **counts, last=np.int32([5, 3]), terms=terms, extent=np.ones((0, 6), bool)
    )
    with forced(isa):
        want, got = (BoundOp(x, SHAPES, shared=True).run() for x in (long, short))
    for name in long.outputs:
        assert np.array_equal(got[name], want[name])
    assert np.array_equal(reference.attend(short), reference.attend(long))


def test_in_place_only_the_new_rows_are_written(isa):
    attention = step()
    with forced(isa):
        got = BoundOp(attention, SHAPES, shared=True).run()
    changed = (got["past_key"] != attention.past_key).any(axis=(1, 3))
    assert [np.flatnonzero(row).tolist() for row in changed] == [[4, 5], [2, 3]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": 9}, "the cache has room for 8 tokens, and 9 are needed"),
        ({"lengths": [6, 7]}, "in sequence 1, the length with the cache is 7, outside 0 to 6"),
        ({"lengths": [6, -1]}, "the length with the cache is -1"),
        ({"lengths": [6, 2**62]}, "the length with the cache is 4611686018427387904"),
        ({"starts": [4, 7]}, "first new token is 7, outside 0 to 6"),
        ({"starts": [4, -(2**63)]}, "first new token is -9223372036854775808"),
        ({"positions": [[4, 5], [2, 7]]}, "a position in the rotary tables is 7, outside 0 to 6"),
        ({"positions": [[4, 5], [-1, 0]]}, "a position in the rotary tables is -1"),
    ],
)
def test_a_number_out_of_range_gives_an_error_and_writes_nothing(changes, message):
    attention = step(**changes)
    op = BoundOp(attention, SHAPES, shared=True)
    with pytest.raises(Exception, match=message):
        op.run()
    assert np.array_equal(op["past_key"], attention.past_key)
    assert np.array_equal(op["past_value"], attention.past_value)
    assert np.isnan(op["output"]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"past_value": normal(2, 3, 8, 16)}, "past_value .* has 3 heads where 2"),
        ({"past_key": normal(1, 2, 8, 16)}, "past_key .* has 1 batch entries where 2"),
        ({"past_key": np.ones((2, 2, 8, 16), np.int8)}, "must have scales if it is int8"),
        ({"sin": normal(6, 8)}, "sin .* has 6 rows where 7"),
        ({"cos": normal(7, 4)}, "cos .* has 4 columns where 8"),
        (
            {"rotated": 18, "cos": normal(7, 9), "sin": normal(7, 9)},
            "fewer features than are to be rotated",
        ),
        ({"last": np.int32([5, 3])}, "last .* is given with starts or lengths"),
        ({"starts": None, "lengths": None, "last": np.int32([5, 3, 1])}, "last .* has 3 columns"),
        ({"rotated": 0}, "cos .* is given, but nothing is rotated"),
        ({"starts": np.zeros((3, 1, 1, 1), int)}, "starts .* has 3 batch entries"),
        ({"starts": None, "extent": np.ones(1, bool)}, "a total of 1 keys does not fit 2 new"),
        ({"key": Operand(normal(2, 2, 32), Layout("bshd", 2, 1, 2))}, "heads is out of range"),
    ],
)
def test_operands_that_do_not_fit_are_named(changes, message):
    with pytest.raises(Exception, match=message):
        BoundOp(replace(step(), **changes), SHAPES).run()


def test_an_empty_past_may_have_any_other_sizes(isa):
    empty = normal(1, 5, 0, 3)
    attention = replace(
        step(), past_key=empty, past_value=empty, extent=None, starts=None, lengths=None
    )
    assert_step_matches(attention, isa, 2, shared=False)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("precision", ["fast", "bf16", "fp16"])
def test_every_mode_takes_a_cache(isa, precision):
    for seed in range(1 if is_cuda(isa) else 12):
        attention = replace(random_step(seed, np.float32), precision=precision)
        assert_step_matches(attention, isa, 2, shared=False)
