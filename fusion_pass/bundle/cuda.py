"""Compiles ahead every variant of the CUDA kernel that a model's ops may ask for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion_pass.errors import OptionError
from fusion_pass.formats.onnx.convert import to_ir
from fusion_pass.formats.onnx.op import in_view
from fusion_pass.formats.onnx.view import read_view
from fusion_pass.graph.names import NATIVE_OP
from fusion_pass.graph.shapes.sizes import Size, divide
from fusion_pass.graph.view import INT64, Array, DType, Node, Unknown, Value
from fusion_pass.kernels.cuda.driver import nvrtc_release
from fusion_pass.kernels.cuda.offline import SHARED_MEMORY, compile_into, variants
from fusion_pass.op.attention import Action, Attention, Layout, Operand, Term
from fusion_pass.progress import Progress
from fusion_pass.report import Report

if TYPE_CHECKING:
    import onnx

FOLDER = "cuda-kernels"  # kernels/cuda/cache.cpp looks for it beside the library
_LENGTHS = (1, 2, 1000, 8192)  # one of each kind that the kernel tells apart
_GROUPS = (1, 32, 64)  # likewise


def capabilities(architectures: Sequence[str]) -> list[int]:
    """From names such as sm_90, 90 and 9.0, which commas may separate."""
    found = set()
    for name in (part.strip() for names in architectures for part in names.split(",")):
        digits = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", name.lower())
        if not digits or int(digits[1] + digits[2]) not in SHARED_MEMORY:
            known = ", ".join(f"sm_{number}" for number in SHARED_MEMORY)
            raise OptionError(f'the CUDA architecture "{name}" is none of {known}')
        found.add(int(digits[1] + digits[2]))
    if found:
        nvrtc_release()  # so that a missing compiler is reported before any work is done
    return sorted(found)


def write(
    model: onnx.ModelProto, bundle: Path, wanted: Sequence[int], report: Report, progress: Progress
) -> dict[str, Any]:
    """Returns its part of the manifest."""
    jobs: dict[tuple[bytes, int], None] = {}
    skipped = []
    for node in read_view(to_ir(model, report.model)).all_nodes():
        if node.op != NATIVE_OP:
            continue
        try:
            for call, capability in product(list(_calls(node)), wanted):
                jobs |= {(variant, capability): None for variant in variants(call, capability)}
        except Unknown as reason:
            skipped.append(node.name)
            report.notes.append(f"{node} will be compiled on the GPU's machine, as {reason}")
    if jobs:
        (bundle / FOLDER).mkdir()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        progress("Compiling for CUDA", 0, len(jobs))
        results = pool.map(lambda job: compile_into(bundle / FOLDER, *job), jobs)
        for done, _ in enumerate(results, 1):
            progress("Compiling for CUDA", done, len(jobs))
    names = [f"sm_{capability}" for capability in wanted]
    report.notes.append(f"{len(jobs)} CUDA variants were compiled, for {', '.join(names)}")
    return {
        "architectures": names,
        "nvrtc": nvrtc_release(),
        "variants": len(jobs),
        "ops_not_compiled": skipped,
    }


def _calls(node: Node) -> Iterator[Attention[Array]]:
    """One of each kind that the op may get. An axis that is not fixed is taken not to broadcast."""
    attention = in_view(node)
    (_, heads, queries, depth), (_, key_heads, keys, _), (_, value_heads, _, width) = (
        _logical_sizes(node, x) for x in attention.matrices
    )
    if not isinstance(depth, int) or not isinstance(width, int):
        raise Unknown("its head size is known only at run time")
    if attention.slots:
        queries = keys = _sizes(node, attention.slots)[3]
    lengths = _choices(None if attention.has_cache else keys, _LENGTHS)
    group = divide(heads, value_heads if key_heads == 1 else key_heads)
    dtype = _dtype(query := attention.query.tensor)
    has_rows = any(_sizes(node, x)[2] != 1 for x in attention.extras)
    rows = _choices(None if queries == 1 and has_rows else queries, _LENGTHS)
    for count, i, j in product(_choices(group, _GROUPS), rows, lengths):
        if queries == keys and i != j and queries != 1 and not attention.has_cache:
            continue

        def stand_in(x: Value, full: tuple[int, ...] = (1, count, i, j)) -> Array:
            shape = [1 if own == 1 else n for own, n in zip(_sizes(node, x), full, strict=True)]
            return _blank(shape, _dtype(x))

        call = replace(attention, slots=None).map(stand_in)
        if call.last is not None:
            last = _blank((1, 1, 1, 1), call.last.dtype)
            call = call.spelled_out(last, last, last)
        call = replace(
            call.without_step(),
            output=Layout(),
            query=Operand(_blank((1, count, 1 if queries == 1 else i, depth), dtype)),
            key=Operand(_blank((1, 1, j, depth), _dtype(attention.past_key or query))),
            value=Operand(_blank((1, 1, j, width), _dtype(attention.past_value or query))),
            lengths=call.lengths,
        )
        yield call
        if attention.slots:  # unless every token is there, they are a mask
            term = Term(mask=_blank((1, 1, 1, j), INT64), action=Action.REPLACE, fill=-np.inf)
            yield replace(call, terms=(*call.terms, term))


def _choices(size: Size | None, otherwise: Sequence[int]) -> Sequence[int]:
    return [size] if isinstance(size, int) and size > 0 else otherwise


def _sizes(node: Node, value: Value) -> tuple[Size, ...]:
    """With at least four axes. A size that the file states fills in for one that is not proved."""
    shape = node.graph.shape(value)
    if value.declared and len(value.declared) == len(shape):
        pairs = zip(shape, value.declared, strict=True)
        shape = tuple(a if isinstance(a, int) or not isinstance(b, int) else b for a, b in pairs)
    return (1,) * (4 - len(shape)) + shape


def _logical_sizes(node: Node, operand: Operand[Value]) -> list[Size]:
    shape = _sizes(node, operand.tensor)[bool(operand.layout.merged_heads) :]
    return operand.layout.logical(shape, partial(node.graph.facts.quotient, exact=True))


def _dtype(value: Value) -> DType:
    if value.dtype is None:
        raise Unknown(f'the type of "{value.name}" is unknown')
    return value.dtype


def _blank(shape: Sequence[int], dtype: DType) -> Array:
    return np.broadcast_to(np.zeros((), dtype), shape)
