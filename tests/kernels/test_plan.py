"""Tile sizes and the work split, for CPUs that are made up."""

import ctypes

import pytest

import fusion_pass

FIELDS = (
    "narrow",
    "streams",
    "together",
    "key_tile",
    "strips_per_block",
    "blocks_per_head",
    "key_splits",
    "tasks",
    "workers",
    "uncut_tasks",
    "cuts",
)
KB = 1024


def plan(
    kv_heads,
    rows,
    keys,
    size,
    threads=2,
    l1=32 * KB,
    l2=1024 * KB,
    lanes=(16, 64),
    pairs=0,
    adjoining=1,
):
    def numbers(*values):
        return (ctypes.c_int64 * len(values))(*values)

    result = numbers(*[0] * len(FIELDS))
    ctypes.CDLL(fusion_pass.library_path()).FusionPassPlanCpu(
        numbers(kv_heads, rows, keys, size, size, pairs, adjoining),
        numbers(threads, l1, l2, *lanes),
        result,
    )
    return dict(zip(FIELDS, result, strict=True))


@pytest.mark.parametrize("threads", [2, 16, 64])
@pytest.mark.parametrize(
    "sizes",
    [
        (96, 128, 128, 64),
        (6, 1500, 1500, 64),
        (2, 14336, 2048, 64),
        (8, 4, 4096, 128),
        (1, 32, 32768, 128),
    ],
)
def test_every_thread_gets_work(sizes, threads):
    found = plan(*sizes, threads=threads)
    assert found["workers"] == threads
    assert found["tasks"] >= 2 * threads


def test_heads_that_share_their_rows_are_decoded_together():
    found = plan(8, 4, 4096, 128, adjoining=8)
    assert found["together"] == found["strips_per_block"] == 8 and found["key_splits"] >= 4
    assert found["key_tile"] * 8 * 2 * 128 * 4 <= 256 * KB
    assert plan(8, 512, 4096, 128, adjoining=8)["together"] == 1


def test_a_tiny_call_wakes_no_thread():
    assert plan(1, 16, 16, 32, threads=64)["workers"] == 1


def test_keys_are_split_only_when_there_are_too_few_rows():
    assert plan(1, 1, 8192, 128, threads=8)["key_splits"] > 1
    assert plan(96, 512, 8192, 128, threads=8)["key_splits"] == 1


def test_tiles_follow_the_caches():
    small, large = (
        plan(8, 4096, 4096, 64, l1=l1 * KB, l2=l2 * KB) for l1, l2 in ((16, 128), (64, 2048))
    )
    assert small["key_tile"] < large["key_tile"]
    assert small["strips_per_block"] < large["strips_per_block"]


def test_bf16_operands_leave_room_for_more_keys_unless_decoding():
    assert plan(8, 4096, 4096, 64, pairs=1)["key_tile"] >= 2 * plan(8, 4096, 4096, 64)["key_tile"]
    assert plan(8, 4, 4096, 72, pairs=1) == plan(8, 4, 4096, 72)


def test_decoding_takes_long_tiles_only_if_it_need_not_copy_them():
    in_place, packed = plan(8, 4, 4096, 128), plan(8, 4, 4096, 72)
    assert in_place["streams"] and not packed["streams"]
    assert packed["key_tile"] * 2 * 72 * 4 <= 32 * KB
    assert in_place["key_tile"] >= 8 * packed["key_tile"]


@pytest.mark.parametrize("rows", [1, 17, 4097])
def test_absurdly_small_caches_still_give_a_plan_that_covers_every_row(rows):
    found = plan(3, rows, 999, 512, l1=1, l2=1)
    assert found["key_tile"] > 0 and found["key_tile"] % 4 == 0
    assert found["strips_per_block"] * found["blocks_per_head"] * 64 >= rows
