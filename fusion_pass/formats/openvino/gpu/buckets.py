"""Rounds lengths up to powers of two, as the GPU plugin builds a custom kernel for every new shape."""

from __future__ import annotations

from collections.abc import Sequence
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
class Measured:
    """The sizes of a call at run time. Its inputs are counted in the order of `in_order`."""

    shapes: Port  # four for each input
    shortfalls: Port  # from each of those to its bucket, or 0 where that is not needed
    is_open: np.ndarray  # [inputs, 4]: which sizes are rounded up
    table: Port  # [1, 1, inputs + 1, 4]: the kernel's input 3, whose own row has the scores' sizes
    queries: Port  # their true number, as a list of one


def in_order(attention: Attention[Port]) -> dict[str, Port]:
    """The inputs as the kernel has them: tables last, as they do not broadcast against the rest."""
    inputs = attention.inputs
    return {x: inputs[x] for x in sorted(inputs, key=lambda name: spec_of(name).role == "table")}


def measured(build: Builder, attention: Attention[Port]) -> Measured:
    """Each tensor must have four axes.

    The work on sizes is vectorised, as each op takes time. It has no comparison, as the plugin
    would run that on the device, and then wait for it.
    """
    inputs = in_order(attention)
    specs, is_open = list(map(spec_of, inputs)), _open_axes(attention)
    shapes = build.join(*(build("Shape", x) for x in inputs.values()))

    where = np.arange(4 * len(inputs)).reshape(-1, 4)  # of each logical size, in `shapes`
    for n, own in enumerate(attention.layouts[:3]):
        where[n] = where[n, own.to_logical]
    extras = where[[spec.role == "scores" for spec in specs]]
    rows, columns = [where[0, 2], *extras[:, 2]], [where[1, 2], *extras[:, 3]]
    # No queries stay none, so that the plugin skips the kernel. No keys still give zeros.
    buckets = [(0 if n in rows else 1, *BUCKETS) for n in range(where.size)]
    shortfalls = build("Mul", _shortfall(build, shapes, buckets), build.constant(is_open.ravel()))
    queries = build.pick(shapes, rows)
    if len(rows) > 1:  # no rows at all, broadcast against one, are none
        least, most = (build.with_axes(op, queries, [0]) for op in ("ReduceMin", "ReduceMax"))
        queries = build("Min", most, build("Mul", least, most))
    table = build.join(shapes, queries)
    layout = np.insert(where, 3, [0, 0, where.size, where[1, 2]], axis=0)
    sizes = build.pick(table, layout.ravel().tolist())

    # The kernel cannot fail, and in buckets nothing else would notice lengths that disagree.
    given = build.pick(table, [*rows, *columns, where[2, 2]])
    wanted = [where.size] * len(rows) + [where[1, 2]] * (len(columns) + 1)
    gaps = build.gap(given, build.pick(table, wanted)), build.gap(given, build.constant(1))
    fault = build.with_axes("ReduceMax", build("Min", *gaps), [0])
    label = "the_lengths_of_the_masks_queries_and_keys_must_agree"
    checked = build.unless(fault, build.cast(sizes, _INT32), [1, 1, len(layout), 4], label)
    return Measured(shapes, shortfalls, is_open, checked, queries)


def _open_axes(attention: Attention[Port]) -> np.ndarray:
    """For each input and axis: whether it is a length that is known only at run time."""
    inputs = in_order(attention).values()
    orders = [x.order for x in attention.layouts[:3]] + ["bhss"] * (len(inputs) - 3)
    is_unknown = np.array([[size is None for size in dimensions(x) or ()] for x in inputs])
    return is_unknown & np.array([[axis == "s" for axis in order] for order in orders])


def padded(build: Builder, x: Port, number: int, sizes: Measured) -> Port:
    """A copy of an input, with the sizes of its buckets."""
    return _pad(build, x, build.pick(sizes.shortfalls, range(4 * number, 4 * number + 4)))


def cut(build: Builder, x: Port, axis: int, length: Port) -> Port:
    """This is a negative Pad. The plugin takes a Slice for an op that it may be able to skip, and
    so has the kernel write its padded result into the caller's smaller output tensor."""
    if x.get_partial_shape()[axis].is_static:
        return x
    amounts = build("Sub", length, build("Shape", x))
    return _pad(build, x, build("Mul", amounts, build.constant(np.arange(4) == axis)))


def _shortfall(build: Builder, sizes: Port, buckets: Sequence[Sequence[int]]) -> Port:
    """From each size to the least of its buckets that holds it."""
    gaps = build("Sub", build.constant(buckets), build.with_axes("Unsqueeze", sizes, [1]))
    gaps = build("FloorMod", gaps, build.constant(2 * BUCKETS[-1]))  # negative ones become huge
    return build("ReduceMin", gaps, build.constant([1]), keep_dims=False)


def _pad(build: Builder, x: Port, amounts: Port) -> Port:
    return build("Pad", x, build.constant([0] * 4), amounts, pad_mode="constant")
