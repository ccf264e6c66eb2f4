"""Compiles both variants of the OpenCL kernel for Intel's GPUs, with ocloc. Nothing runs."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from fusion_pass.formats.openvino.gpu.source import kernel_source
from fusion_pass.formats.openvino.gpu.tiles import Limits, choose
from fusion_pass.op.attention import Attention, Operand, Term
from tools.bench.tables import print_table

_INTEL = Limits(local_memory=64 << 10, work_group=512, compute_units=96, registers=128)


class Built(NamedTuple):
    lanes: int
    registers: int
    spilled: int  # bytes for each thread
    instructions: int
    multiply_adds: int


def source_for(element: str, queries: int, size: int, *, rich: bool, sub_groups: bool) -> str:
    """Padded causal attention with dynamic lengths. If `rich`, it has four more features."""
    query, key = (element, (2, 32, queries, size)), (element, (2, 8, 512, size))
    inputs = [query, key, key, ("int", (1, 1, 9, 4)), ("uchar", (2, 1, 1, 512))]
    terms, extras = (Term(mask=4, right=0, from_end=True, fill=-65504.0),), {}
    if rich:
        inputs += [(element, (1, 32, 1, 1))] * 2 + [(element, (1, 32, queries, 512))]
        terms, extras = (*terms, Term(slopes=5, bias=7)), {"sinks": 6, "softcap": 50.0}
    attention = Attention(*map(Operand, range(3)), scale=0.1, terms=terms, **extras)
    tensors = {f"INPUT{n}": x for n, x in enumerate(inputs)} | {"OUTPUT0": query}
    tiles = choose(replace(_INTEL, sub_groups=sub_groups), size, size, len(inputs) - 4)
    assert tiles.sub_groups == sub_groups
    return "".join(_plugin_macros(tensors)) + kernel_source(attention, tiles, _INTEL, views=True)


def _plugin_macros(tensors: dict[str, tuple[str, tuple[int, ...]]]) -> Iterator[str]:
    """What the GPU plugin puts before a custom kernel."""
    for name, (element, shape) in tensors.items():
        yield f"#define {name}_TYPE {element}\n"
        lists = {"DIMS": shape, "LOWER_PADDING": [0] * 4, "UPPER_PADDING": [0] * 4}
        for key, numbers in lists.items():
            yield f"#define {name}_{key}_INIT {{ {','.join(map(str, numbers))}, }}\n"


def built(source: str, device: str) -> Built:
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "kernel.cl").write_text(source, "utf-8")
        command = f"ocloc compile -file kernel.cl -device {device} --format zebin -options"
        settings = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": name}
        done = subprocess.run(
            [*command.split(), "-cl-std=CL1.2"], cwd=name, env=settings, capture_output=True
        )
        assert done.returncode == 0, done.stdout.decode()
        # The binary describes each kernel in text, with any memory that it spills to.
        binary = next(Path(name).glob("kernel*.bin")).read_bytes()
        description = re.findall(rb"- name: +attention\n.*?\n(?:  - name|\S)", binary, re.S)[0]
        lanes = int(re.findall(rb"simd_size: +(\d+)", description)[0])
        text = next(Path(name).glob(f"*_simd{lanes}_entry_*.asm")).read_text("utf-8")
    registers = int(re.findall(rb"grf_count: +(\d+)", description)[0])
    spilled = sum(map(int, re.findall(rb"_space\s+size: +(\d+)", description)))
    count = int(re.findall(r"\.instCount (\d+)", text)[0])
    return Built(lanes, registers, spilled, count, len(re.findall(r" mad \(.*:f ", text)))


def report() -> None:
    def cells(device: str, size: int, sub_groups: bool) -> list[str]:
        source = source_for("half", 512, size, rich=False, sub_groups=sub_groups)
        name = "sub-groups" if sub_groups else "portable"
        return [device, str(size), name, *map(str, built(source, device))]

    headings = ["GPU", "Head size", "Variant", "Lanes", "Registers", "Spilled bytes"]
    rows = (cells(*case) for case in product(("tgllp", "dg2"), (64, 128), (False, True)))
    print_table([*headings, "Instructions", "Multiply-adds"], rows)
