"""The kernel's tiles for made-up devices, and its registers on Intel's GPUs."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusion_pass.formats.openvino.gpu.source import kernel_source
from fusion_pass.formats.openvino.gpu.tiles import Limits, choose
from fusion_pass.op.attention import Attention, Operand, Term

INTEL = Limits(local_memory=64 << 10, work_group=512, compute_units=96, registers=128)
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


def plugin_macros(tensors):
    """What the GPU plugin puts before a custom kernel."""
    for name, (element, shape) in tensors.items():
        lists = {"DIMS": shape, "LOWER_PADDING": [0] * 4, "UPPER_PADDING": [0] * 4}
        yield f"#define {name}_TYPE {element}\n"
        for key, numbers in lists.items():
            yield f"#define {name}_{key} (size_t[]){{{', '.join(map(str, numbers))}}}\n"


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
    tmp_path, device, element, queries, size, rich, sub_groups
):
    query, key = (element, (2, 32, queries, size)), (element, (2, 8, 512, size))
    inputs = [query, key, key, ("int", (1, 1, 9, 4)), ("uchar", (2, 1, 1, 512))]
    terms, extras = (Term(mask=4, right=0, from_end=True, fill=-65504.0),), {}
    if rich:
        inputs += [(element, (1, 32, 1, 1))] * 2 + [(element, (1, 32, queries, 512))]
        terms, extras = (*terms, Term(slopes=5, bias=7)), {"sinks": 6, "softcap": 50.0}
    attention = Attention(*map(Operand, range(3)), scale=0.1, terms=terms, **extras)
    tensors = {f"INPUT{n}": x for n, x in enumerate(inputs)} | {"OUTPUT0": query}
    tiles = choose(replace(INTEL, sub_groups=sub_groups), size, size, len(inputs) - 4)
    assert tiles.sub_groups == sub_groups
    source = kernel_source(attention, tiles, INTEL, views=True)
    (tmp_path / "kernel.cl").write_text("".join(plugin_macros(tensors)) + source)
    command = (
        f"ocloc compile -file kernel.cl -device {device} --format zebin -options -cl-std=CL1.2"
    )
    done = subprocess.run(command.split(), cwd=tmp_path, env={}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    # The binary holds a description of each kernel as text, with any memory that it spills to.
    description = next(tmp_path.glob("*.bin")).read_bytes()
    assert re.search(rb"name: +attention", description)
    assert b"per_thread_memory_buffers" not in description and "spill" not in done.stdout
