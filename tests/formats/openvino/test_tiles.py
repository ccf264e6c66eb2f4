"""The kernel's tiles for made-up devices, and its registers on Intel's GPUs."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusion_pass.formats.openvino.gpu.tiles import Limits, choose
from tools.bench.intel_gpu import built, source_for

sizes = st.one_of(st.none(), st.integers(1, 1024))


@given(st.integers(1024, 1 << 20), st.integers(1, 2048), st.sampled_from([128, 255]), sizes, sizes)
def test_the_tiles_fit_any_device(memory, items, registers, depth, width):
    tiles = choose(Limits(memory, items, 8, registers), depth, width)
    assert tiles.memory * 16 <= memory and tiles.items <= items
    assert tiles.slice_keys % 4 == 0 and tiles.keys % tiles.slice_keys == 0


def test_less_local_memory_gives_smaller_tiles():
    tiles = [choose(Limits(kilobytes << 10, 256, 8, 255), 128, 128) for kilobytes in (48, 16, 2)]
    areas = [x.queries * x.keys for x in tiles]
    assert areas[0] > areas[1] > areas[2]


@pytest.mark.skipif(not shutil.which("ocloc"), reason="needs ocloc, from intel-opencl-icd")
@pytest.mark.parametrize("device", ["tgllp", "dg2"])
@pytest.mark.parametrize(
    ("element", "queries", "size", "rich"),
    [
        ("half", 512, 64, False),
        ("half", 512, 128, True),
        ("float", 512, 128, False),
        ("float", 512, 80, True),
        ("half", 1, 128, True),
    ],
)
@pytest.mark.parametrize("sub_groups", [False, True])
@pytest.mark.sampled(5)
def test_the_kernel_compiles_for_intel_gpus_without_spills(
    device, element, queries, size, rich, sub_groups
):
    kernel = built(source_for(element, queries, size, rich=rich, sub_groups=sub_groups), device)
    assert kernel.multiply_adds and not kernel.spilled
