"""Tiles and the work split, for GPUs that are made up."""

import itertools

import pytest

from tests.kernels.cuda.offline import (
    AMPERE,
    DECODE,
    DECODING,
    GPUS,
    HALF,
    HOPPER,
    KB,
    PREFILL,
    SPLIT_TF32,
    TF32,
    Limits,
    Sizes,
    features,
    plan,
)

SMALL = Limits(87, 4, 48 * KB, 64 * KB, 512 * KB, False)


@pytest.mark.parametrize("limits", [*GPUS.values(), SMALL], ids=[*GPUS, "small"])
@pytest.mark.parametrize("operands", [HALF, TF32, SPLIT_TF32])
def test_any_head_size_gets_tiles_that_fit_and_cover_the_call(limits, operands):
    sizes = [1, 8, 40, 64, 80, 128, 192, 256, 264, 576, 5000]
    calls = [PREFILL, DECODING, Sizes(1, 1, 71, 1, 300), Sizes(3, 2, 1, 33, 1)]
    for size, value_size, call in itertools.product(sizes, sizes, calls):
        found = plan(features(size, operands=operands, value_size=value_size), call, limits)
        tiling, grid = found.tiling, found.grid
        assert tiling.shared_bytes <= limits.shared_per_block
        assert not any(n % 16 for n in (tiling.rows, tiling.keys, tiling.slice, tiling.chunk))
        assert tiling.chunk <= 256
        assert grid.units * grid.rows == call.kv_heads * call.group * call.queries
        assert grid.row_tiles * tiling.rows >= grid.rows
        assert grid.key_tiles * tiling.keys >= call.keys
        assert 1 <= grid.splits <= grid.key_tiles


def test_the_path_follows_the_gpu_the_operands_and_the_rows():
    def path(wanted, gpu, sizes=PREFILL):
        return plan(wanted, sizes, GPUS[gpu]).tiling.path

    assert path(features(128), "sm_90") == HOPPER
    assert path(features(128), "sm_80") == path(features(128), "sm_120") == AMPERE
    for unfit in (features(128, operands=TF32), features(43), features(512)):
        assert path(unfit, "sm_90") == AMPERE
    assert {path(features(128), gpu, DECODING) for gpu in GPUS} == {DECODE}


@pytest.mark.parametrize(("queries", "rows"), [(128, 128), (384, 192), (512, 256)])
def test_small_heads_take_the_warpgroups_that_waste_the_fewest_rows(queries, rows):
    found = plan(features(64), Sizes(132, 1, 1, queries, queries), GPUS["sm_90"])
    assert found.tiling.rows == rows


def test_tiles_follow_the_shared_memory():
    wanted = features(128, operands=TF32)
    small, large = (plan(wanted, PREFILL, limits).tiling for limits in (SMALL, GPUS["sm_90"]))
    assert small.rows * small.keys < large.rows * large.keys


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("group", [1, 4, 16, 48, 64])
def test_decoding_reads_a_kv_head_once_and_splits_its_keys_to_fill_the_gpu(gpu, group):
    found = plan(features(128), Sizes(1, 4, group, 1, 32768), GPUS[gpu])
    assert (found.grid.pack, found.grid.row_tiles) == (group, 1)
    assert (
        0.9 < found.blocks / GPUS[gpu].multiprocessors <= found.tiling.resident
    )  # and all run at once


def test_keys_are_split_only_when_there_are_too_few_rows():
    assert plan(features(128), Sizes(1, 8, 1, 128, 32768), GPUS["sm_90"]).grid.splits > 1
    assert plan(features(128), PREFILL, GPUS["sm_90"]).grid.splits == 1


@pytest.mark.parametrize("gpu", GPUS)
def test_a_node_has_at_most_four_tilings_whatever_its_lengths(gpu):
    lengths = [1, 2, 7, 33, 128, 197, 384, 1500, 131072]
    calls = (Sizes(b, 4, 2, q, k) for b, q, k in itertools.product((1, 5, 64), lengths, lengths))
    assert len({bytes(plan(features(64), call, GPUS[gpu]).tiling) for call in calls}) <= 4


def test_causal_heads_take_turns_in_sections_that_fit_the_cache():
    causal = features(128, {"right": 1})
    small, large = (plan(causal, PREFILL, GPUS[gpu]).grid.section for gpu in ("sm_86", "sm_90"))
    assert PREFILL.group <= small < large < PREFILL.batch * PREFILL.kv_heads * PREFILL.group


def test_an_older_gpu_is_told_so():
    with pytest.raises(RuntimeError, match=r"capability 8\.0 or newer, and this one has 7\.5"):
        plan(features(64), PREFILL, Limits(75, 40, 64 * KB, 64 * KB, 4096 * KB, False))


def test_a_length_beyond_the_kernels_indices_is_refused():
    with pytest.raises(RuntimeError, match="at most 2"):
        plan(features(64), Sizes(1, 1, 1, 1, 2**31), GPUS["sm_90"])
