"""Sorts a model's fused ops into the variants that its one function body chooses among."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import DType, static
from fusion_pass.op.attention import Attention, Layout


class Variant(NamedTuple):
    attention: Attention[tuple[int | None, ...]]  # each tensor is the sizes that the body relies on
    cache_type: DType | None  # if it is not the query's


OUTPUTS = "outputs"  # stands for all of them


def variants_of(calls: Mapping[ir.Node, Attention[Recipe]]) -> dict[ir.Node, Variant]:
    """Calls share one if they differ only in which axes are known to have one element."""

    def loosened(x: Variant) -> Variant:
        loose = x.attention.map(lambda sizes: tuple(None if n == 1 else n for n in sizes))
        return x._replace(attention=loose)

    exact = {node: _variant(call) for node, call in calls.items()}
    groups = defaultdict(list)
    for variant in exact.values():
        groups[loosened(variant)].append(variant.attention.inputs)
    shared = {}
    for loose, members in groups.items():
        axes = {name: zip(*(x[name] for x in members), strict=True) for name in members[0]}
        sizes = {
            name: tuple(x[0] if len(set(x)) == 1 else None for x in own)
            for name, own in axes.items()
        }
        shared[loose] = loose._replace(attention=loose.attention.with_inputs(sizes))
    return {node: shared[loosened(variant)] for node, variant in exact.items()}


def _variant(call: Attention[Recipe]) -> Variant:
    """The call without what the body takes at run time: its scale, lengths and float types."""
    sizes = {name: tuple(1 if n == 1 else None for n in x.shape) for name, x in call.inputs.items()}
    for name, x in zip(("query", "key", "value"), call.matrices, strict=True):
        pairs = zip(x.layout.order, x.tensor.shape, strict=False)
        sizes[name] = tuple(n if axis in "hd" and isinstance(n, int) else None for axis, n in pairs)
    for name in sizes.keys() & {"cos", "sin"}:
        sizes[name] = (*sizes[name][:-1], static(call.inputs[name].shape[-1]))
    own, cache = call.query.tensor.dtype, (call.past_key or call.query.tensor).dtype
    attention = replace(call.with_inputs(sizes), scale=1.0, precision="fp32")
    return Variant(attention, None if cache == own else cache)


def disputed_shapes(variants: Sequence[Variant], opset: int) -> set[str]:
    """The inputs and outputs whose shapes one variant may have and another cannot take."""
    ops = [variant.attention for variant in variants]
    names = {name for op in ops for name in op.inputs}
    cores = {
        replace(
            op, output=Layout(), softcap=0.0, nan_guard=False, scales=None, sinks=None, terms=()
        )
        for op in ops
    }
    # Before opset 11 the branches' outputs must have the same shapes.
    if len(cores if opset >= 11 else ops) > 1:
        return names | {OUTPUTS}
    return {name for name in names if len({op.inputs.get(name) for op in ops}) > 1}
