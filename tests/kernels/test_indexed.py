"""Labels, tables and masks after the softmax, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_pass.op.attention import Action, Attention, Operand, Term
from tests.kernels.cases import random_indexed
from tests.kernels.harness import BoundOp, assert_matches_reference, forced, is_cuda, run_poisoned
from tests.support import normal


@pytest.mark.sampled(6)
@pytest.mark.parametrize("first", range(0, 240, 30))
def test_random_calls_match_the_reference(isa, first):
    for seed in range(first, first + (5 if is_cuda(isa) else 30)):
        mode = ("fp32", "fp32", "bf16")[seed % 3]
        attention = random_indexed(seed, mode, large=is_cuda(isa) and seed % 5 > 1)
        assert_matches_reference(attention, isa, 1 + seed % 4)


@pytest.mark.parametrize("form", ["labels", "regions"])
def test_keys_that_are_hidden_in_the_middle_of_a_row_are_not_read(form):
    """Every value but the first eight and the last 600 is NaN, and the last 64 queries run."""
    keys = 2048
    value = normal(1, 1, keys, 16)
    value[:, :, 300:-600] = np.nan
    is_seen = (np.arange(keys) < 8) | (np.arange(keys) >= keys - 100)
    if form == "labels":
        term = Term(labels=is_seen.astype(np.int64), least=np.array(1), fill=-np.inf)
    else:
        table = np.stack([np.arange(keys) < 8, np.ones(keys, bool), np.zeros(keys, bool)])
        band = {"left": 30, "right": 0, "from_end": True, "regions": True}
        term = Term(keeps=table, row_index=np.array(0), fill=-np.inf, **band)
    matrices = map(Operand, (normal(1, 1, 64, 16), normal(1, 1, keys, 16, seed=1), value))
    with forced(threads=1):
        assert np.isfinite(run_poisoned(Attention(*matrices, terms=(term,)), (1, 1, 64, 16))).all()


TABLE = Term(gains=normal(1, 2, 1, 8), row_index=np.arange(4)[:, None])


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([replace(TABLE, gains=normal(7))], "query 3 reads outside a table of 7 elements"),
        ([replace(TABLE, row_index=np.array(-1))], "query 0 reads outside"),
        ([replace(TABLE, row_index=np.array(2**63 - 2))], "query 0 reads outside"),
        ([replace(TABLE, key_index=np.array([0, 1, 8, 0, 0]))], "query 0 reads outside"),
        ([replace(TABLE, gains=normal(0))], "gains0 .* is empty"),
        ([replace(TABLE, regions=True)], "gains0 .* has 1 rows where 3"),
        ([replace(TABLE, keeps=np.ones(8, bool))], "second table"),
        ([replace(TABLE, row_index=None)], "the inputs of term 0 do not fit together"),
        ([replace(TABLE, action=Action.ZERO)], "the inputs of term 0 do not fit together"),
        ([Term(labels=np.zeros(5, int))], "the inputs of term 0 do not fit together"),
        ([Term(labels=np.zeros((4, 5), int), most=np.array(0))], "labels0 .* has 4 rows where 1"),
        ([TABLE] * 4, "at most 3 terms may have labels or a table"),
    ],
)
def test_inputs_that_do_not_fit_are_named(terms, message):
    matrices = (Operand(normal(1, 2, rows, 8)) for rows in (4, 5, 5))
    with pytest.raises(Exception, match=message):
        BoundOp(Attention(*matrices, terms=tuple(terms)), [(1, 2, 4, 8)]).run()
