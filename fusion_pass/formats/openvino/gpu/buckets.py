"""Pads lengths to powers of two, as the GPU plugin builds a custom kernel for every new shape."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.package import Port
from fusion_pass.formats.openvino.types import dimensions
from fusion_pass.op.attention import Attention
from fusion_pass.op.schema import spec_of

# One query has a path of its own in the kernel, and one element along any axis broadcasts.
BUCKETS = (1, *(2**n for n in range(6, 30)))
_INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class Padded:
    tensors: list[Port]
    sizes: Port  # [1, 1, inputs, 4]: the kernel's input 3, whose own row holds the scores' sizes
    queries: Port  # their true number, as a list of one


def bucketed(build: Builder, attention: Attention[Port]) -> Padded:
    """Each tensor must have four axes.

    The work on sizes is vectorised, as each op takes time. It has no comparison, as the plugin
    would run that on the device, and then wait for it.
    """
    tensors, specs = list(attention.inputs.values()), list(map(spec_of, attention.inputs))
    layouts = iter(attention.layouts)
    orders = [next(layouts).order if spec.role == "matrix" else "bhss" for spec in specs]
    shapes = build.join(*(build("Shape", x) for x in tensors))
    is_open = np.array(
        [
            [
                axis == "s" and size is None
                for axis, size in zip(order, dimensions(x) or (), strict=True)
            ]
            for x, order in zip(tensors, orders, strict=True)
        ]
    )
    pads = build("Mul", _shortfall(build, shapes), build.constant(is_open.ravel()))
    padded = [
        _pad(build, x, build.pick(pads, range(4 * n, 4 * n + 4)), is_open[n])
        for n, x in enumerate(tensors)
    ]

    where = np.arange(4 * len(tensors)).reshape(-1, 4)  # of each logical size, in `shapes`
    for n, own in enumerate(attention.layouts[:3]):
        where[n] = where[n, own.to_logical]
    extras = where[[spec.role == "scores" for spec in specs]]
    rows, columns = [where[0, 2], *extras[:, 2]], [where[1, 2], *extras[:, 3]]
    queries = build.with_axes("ReduceMax", build.pick(shapes, rows), [0])
    if len(rows) > 1:  # no rows at all, broadcast against one, are none
        least = build.with_axes("ReduceMin", build.pick(shapes, rows), [0])
        queries = build("Min", queries, build("Mul", least, queries))
    table = build.join(shapes, queries)
    layout = np.insert(where, 3, [0, 0, where.size, where[1, 2]], axis=0)
    sizes = build.pick(table, layout.ravel().tolist())

    # The kernel cannot fail, and after padding nothing else would notice lengths that disagree.
    given = build.pick(table, [*rows, *columns, where[2, 2]])
    wanted = [where.size] * len(rows) + [where[1, 2]] * (len(columns) + 1)
    gaps = build.gap(given, build.pick(table, wanted)), build.gap(given, build.constant(1))
    fault = build.with_axes("ReduceMax", build("Min", *gaps), [0])
    label = "the_lengths_of_the_masks_queries_and_keys_must_agree"
    checked = build.unless(fault, build.cast(sizes, _INT32), [1, 1, len(layout), 4], label)
    return Padded(padded, checked, queries)


def cut(build: Builder, x: Port, axis: int, length: Port) -> Port:
    """This is a negative Pad. The plugin takes a Slice for an op that it may be able to skip, and
    so has the kernel write its padded result into the caller's smaller output tensor."""
    is_open = np.arange(4) == axis
    if x.get_partial_shape()[axis].is_static:
        return x
    amounts = build("Mul", build("Sub", length, build("Shape", x)), build.constant(is_open))
    return _pad(build, x, amounts, is_open)


def _shortfall(build: Builder, sizes: Port) -> Port:
    """From each size to the least bucket that holds it."""
    gaps = build("Sub", build.constant(BUCKETS), build.with_axes("Unsqueeze", sizes, [1]))
    gaps = build("FloorMod", gaps, build.constant(2 * BUCKETS[-1]))  # negative ones become huge
    return build("ReduceMin", gaps, build.constant([1]), keep_dims=False)


def _pad(build: Builder, x: Port, amounts: Port, is_open: np.ndarray) -> Port:
    if not is_open.any():
        return x
    return build("Pad", x, build.constant([0] * 4), amounts, pad_mode="constant")
