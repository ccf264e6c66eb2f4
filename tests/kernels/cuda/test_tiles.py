"""Which tiles the CUDA kernel reads, and how: skipped ones, packed ones and 8-bit ones."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_pass.kernels.cuda.driver import gpus
from fusion_pass.op import reference
from fusion_pass.op.attention import Term
from tests.kernels.cuda.calls import CAUSAL, blocks, packed, plain, rounded, stepping
from tests.kernels.harness import (
    BF16,
    CUDA_PATHS,
    assert_matches_reference,
    forced,
    has_cuda,
    run_poisoned,
)
from tests.kernels.test_step import assert_step_matches
from tests.support import normal

pytestmark = pytest.mark.skipif(not has_cuda(), reason="needs onnxruntime-gpu and an NVIDIA GPU")


def output(call, shape, path="cuda", threads=2):
    with forced(path, threads):
        return run_poisoned(call, shape).astype(np.float64)


def with_nan(operand, index):
    tensor = operand.tensor.copy()
    tensor[index] = np.nan
    return replace(operand, tensor=tensor)


@pytest.mark.parametrize("path", CUDA_PATHS)
@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("kind", ["mask", "labels", "table"])
def test_hidden_tiles_in_the_middle_of_a_row_are_not_read(path, queries, kind):
    kept = abs(np.arange(4000) - 2000) > 1500
    zero = np.zeros((1, 1), np.int64)
    parts = {
        "mask": {"mask": kept},
        "labels": {"labels": kept.astype(np.int64), "least": zero + 1},
        "table": {"gains": np.where(kept, 0.5, -np.inf).astype("f4"), "row_index": zero},
    }
    call = plain(queries, 4000, 64, Term(**parts[kind], fill=-np.inf))
    want = reference.attend(call)
    spoilt = replace(call, value=with_nan(call.value, np.s_[:, :, 700:3300]))
    np.testing.assert_allclose(output(spoilt, want.shape, path), want, atol=2e-3, equal_nan=False)


@pytest.mark.parametrize("path", CUDA_PATHS)
@pytest.mark.parametrize("outlier", [1, 3000])
@pytest.mark.parametrize(("queries", "threads"), [(600, 2), (130, 16), (2, 4)])
def test_tiles_in_the_middle_count_where_their_proof_fails(path, outlier, queries, threads):
    call = blocks(queries, 8300, -10000.0)
    call.key.tensor[0, :, 4500] *= outlier
    assert_matches_reference(call, path, threads)


@pytest.mark.parametrize("spoilt", ["query", "key", "none"])
@pytest.mark.parametrize("threads", [2, 5, 100])
def test_a_short_causal_row_finds_for_itself_whether_its_fill_hides(spoilt, threads):
    call = plain(500, 500, 64, Term(right=0, fill=-10000.0), batch=3)
    if spoilt != "none":
        getattr(call, spoilt).tensor[1, :, 490 if spoilt == "key" else 5] *= 10000
    want = reference.attend(call)
    np.testing.assert_allclose(output(call, want.shape, threads=threads), want, atol=0.02)


@pytest.mark.parametrize("path", CUDA_PATHS)
@pytest.mark.parametrize(("queries", "threads"), [(40, 1), (40, 20), (1, 20)])
def test_a_row_may_have_more_tiles_than_the_list_has_entries(path, queries, threads):
    keys = 270_001
    mask = (np.arange(keys) % 9000 < 1000) | (np.arange(keys) > keys - 50)
    call = plain(queries, keys, 16, Term(mask=mask, fill=-10000.0), batch=1)
    want = reference.attend(call)
    got = output(call, want.shape, path, threads)
    np.testing.assert_allclose(got, want, atol=3e-3 * np.abs(want).max(), equal_nan=False)


@pytest.mark.parametrize("path", CUDA_PATHS)
@pytest.mark.parametrize("terms", [(), (replace(CAUSAL, left=200),)], ids=["plain", "window"])
@pytest.mark.parametrize(("length", "size"), [(700, 64), (500, 136), (20, 64)])
@pytest.mark.parametrize("threads", [1, 7, 500])
def test_a_nan_in_one_packed_sequence_reaches_no_other(path, terms, length, size, threads):
    call = packed(length, size, *terms)
    want, odd = reference.attend(call), call.slots[1::2]
    spoilt = odd[odd >= 0]
    matrices = {x: with_nan(getattr(call, x), (0, spoilt)) for x in ("query", "key", "value")}
    got = output(call, want.shape, path, threads)
    np.testing.assert_allclose(got, want, atol=4e-3, equal_nan=False)
    want[0, spoilt] = np.nan
    got = output(replace(call, **matrices), want.shape, path, threads)
    np.testing.assert_allclose(got, want, atol=4e-3)


def relative_error(call, threads=2):
    """The root of the mean square. The mode's bound is far looser."""
    with np.errstate(all="ignore"):
        want = reference.attend(call)
    got, finite = output(call, want.shape, threads=threads), np.isfinite(want)
    assert np.array_equal(np.isfinite(got), finite)
    return np.linalg.norm((got - want)[finite]) / np.linalg.norm(want[finite])


ROUNDED = {
    "plain": {},
    "causal": {"terms": (replace(CAUSAL, action=Term().action, fill=-65504.0),)},
    "capped, with sinks": {"softcap": 5.0, "sinks": np.float32([9])},
    "a head of 80": {"size": 80, "dtype": BF16},
    "a head of 256": {"size": 256},
    "float32": {"dtype": np.float32},
}


@pytest.mark.parametrize("name", ROUNDED)
def test_8_bit_products_are_close_and_lose_nothing_to_an_offset_in_k(name):
    fields = dict(ROUNDED[name])
    call = rounded(fields.pop("size", 128), *fields.pop("terms", ()), **fields)
    assert (3e-3 if gpus()[0][1] == 90 else 0) < relative_error(call) < 0.02
    assert_matches_reference(call, "cuda", 100, tf32=True)
    call.key.tensor[..., 3] += 30
    assert relative_error(call) < 0.025


@pytest.mark.parametrize("value", [3000, np.inf, np.nan])
def test_a_hidden_key_coarsens_no_other(value):
    call = rounded(128, Term(mask=np.arange(8200) % 50 != 7, action=CAUSAL.action, fill=-np.inf))
    call.key.tensor[:, :, 7::50] = value
    assert relative_error(call) < 0.02


def test_padding_that_all_but_fills_a_row_coarsens_no_key():
    call = rounded(128, Term(mask=np.arange(8200) > 8000, action=CAUSAL.action, fill=-np.inf))
    call.key.tensor[:, :, :8000] = 1000
    assert relative_error(call) < 0.02


@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 100), (BF16, 100), (BF16, 2e36)])
@pytest.mark.parametrize("first", [0, 128, 256])  # the first keys are visited last
def test_a_late_tile_of_large_keys_takes_all_the_weight(dtype, size, first):
    call = rounded(128, dtype=dtype)
    call.key.tensor[:, :, first : first + 128] *= size
    call.value.tensor[:, :, first : first + 128] = 5
    np.testing.assert_allclose(output(call, call.query.tensor.shape), 5, rtol=0.01)


@pytest.mark.parametrize("sharpness", [0.01, 1, 8])
def test_8_bit_weights_add_up_to_1(sharpness):
    call = rounded(128)
    call.query.tensor[...] *= sharpness
    call.value.tensor[...] = 1
    np.testing.assert_allclose(output(call, call.query.tensor.shape), 1, atol=2**-8 + 2**-10)


@pytest.mark.parametrize("size", [128, 256])
def test_8_bit_tiles_with_a_bias_may_lie_anywhere_among_bare_ones(size):
    is_biased = np.repeat(np.random.default_rng(0).random(82) < 0.2, 100)
    bias = (is_biased * normal(1, 8200)).astype(np.float16)
    assert relative_error(rounded(size, Term(bias=bias))) < 0.02


@pytest.mark.parametrize("guard", [False, True])
def test_8_bit_products_keep_a_nan(guard):
    call = rounded(128, CAUSAL, nan_guard=guard)
    spoilt = {"query": np.s_[0, 0, 5, 9], "key": np.s_[0, 0, 8000, 1]}
    matrices = {name: with_nan(getattr(call, name), at) for name, at in spoilt.items()}
    assert relative_error(replace(call, **matrices)) < 0.02


def test_8_bit_products_take_a_cache():
    call = replace(stepping([8200, 1500], 515, 8300, 72, 4), precision="int8")
    assert_step_matches(call, "cuda", 2, shared=True)
