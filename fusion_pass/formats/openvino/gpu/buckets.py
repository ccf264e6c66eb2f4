"""Rounds lengths up to powers of two, as the GPU plugin builds a kernel for every new shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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

    is_open: np.ndarray  # [inputs, 4]: which sizes are rounded up
    # Four sizes for each input and then for the output, with 0 for the batch. The output has the
    # true number of queries.
    rounded: Port
    shortfalls: Port  # what the rounding has added to each
    table: Port  # [1, 1, inputs + 1, 4]: the kernel's input 3, whose own row has the scores' sizes


def in_order(attention: Attention[Port]) -> dict[str, Port]:
    """The inputs as the kernel has them: tables last, as they do not broadcast against the rest."""
    inputs = attention.inputs
    return {x: inputs[x] for x in sorted(inputs, key=lambda name: spec_of(name).role == "table")}


def measured(build: Builder, attention: Attention[Port]) -> Measured:
    """Each tensor must have four axes.

    The work on sizes is vectorised, as each op takes time. It has no comparison, as the plugin
    would run that on the device, and then wait for it.
    """
    inputs, is_open = in_order(attention), _open_axes(attention)
    # Each of these numbers is a place in `sizes`.
    stored = np.arange(is_open.size).reshape(-1, 4)
    zero, one, *buckets = range(stored.size, stored.size + 1 + len(BUCKETS))
    logical = stored.copy()
    for n, matrix in enumerate(attention.matrices):
        logical[n] = stored[n, matrix.layout.to_logical]
    known = [size for x in inputs.values() for size in dimensions(x) or ()]
    extras = logical[[spec_of(name).role == "scores" for name in inputs]]
    rows = [logical[0, 2], *(n for n in extras[:, 2] if known[n] != 1)]
    keys, columns = logical[1, 2], [logical[2, 2], *(n for n in extras[:, 3] if known[n] != 1)]

    parts = [*(build("Shape", x) for x in inputs.values()), build.constant([0, *BUCKETS])]
    queries = rows[0]
    if len(rows) > 1:
        parts.append(_broadcast(build, build.pick(build.join(*parts), rows)))
        queries = buckets[-1] + 1
    sizes = build.join(*parts)

    # Each size is rounded up to the least of its candidates.
    steps = []
    for n in range(stored.size):
        own = zero if n in logical[:, 0] else n
        # No queries stay none, so that the plugin skips the kernel. No keys still give zeros.
        steps.append((own, [zero] * (n in rows) + [one, *buckets] if is_open.flat[n] else [own]))
    output = [zero, logical[0, 1], queries, logical[2, 3]]
    steps += [(output[axis], [output[axis]]) for axis in attention.output.to_stored]
    # The kernel cannot fail, and in buckets nothing else would notice lengths that disagree.
    first_check = len(steps)
    steps += [(n, [queries, one]) for n in rows] + [(n, [keys, one]) for n in columns]
    exact = build.pick(sizes, [n for n, _ in steps])
    shortfalls = _shortfalls(build, exact, sizes, [candidates for _, candidates in steps])

    fault = build.with_axes(
        "ReduceMax", build.pick(shortfalls, range(first_check, len(steps))), [0]
    )
    layout = np.insert(logical, 3, [zero, zero, queries, keys], axis=0)
    table = build.cast(build.pick(sizes, layout.ravel().tolist()), _INT32)
    label = "the_lengths_of_the_masks_queries_and_keys_must_agree"
    table = build.unless(fault, table, [1, 1, len(layout), 4], label)
    return Measured(is_open, build("Add", exact, shortfalls), shortfalls, table)


def _open_axes(attention: Attention[Port]) -> Any:
    """For each input and axis: whether it is a length that is known only at run time."""
    inputs = in_order(attention).values()
    orders = [x.order for x in attention.layouts[:3]] + ["bhss"] * (len(inputs) - 3)
    is_unknown = np.array([[size is None for size in dimensions(x) or ()] for x in inputs])
    return np.array([[axis == "s" for axis in order] for order in orders]) & is_unknown


def padded(build: Builder, x: Port, number: int, sizes: Measured) -> Port:
    """A copy of an input, with the sizes of its buckets."""
    return _pad(build, x, four_of(build, sizes.shortfalls, number))


def cut(build: Builder, x: Port, axis: int, sizes: Measured) -> Port:
    """This is a negative Pad. The plugin takes a Slice for an op that it may be able to skip, and
    so has the kernel write its padded result into the caller's smaller output tensor."""
    if x.get_partial_shape()[axis].is_static:
        return x
    amounts = build("Sub", four_of(build, sizes.rounded, len(sizes.is_open)), build("Shape", x))
    return _pad(build, x, build("Mul", amounts, build.constant(np.arange(4) == axis)))


def four_of(build: Builder, sizes: Port, number: int) -> Port:
    return build.pick(sizes, range(4 * number, 4 * number + 4))


def _broadcast(build: Builder, sizes: Port) -> Port:
    """No rows at all, broadcast against one, are none."""
    least, most = (build.with_axes(op, sizes, [0]) for op in ("ReduceMin", "ReduceMax"))
    return build("Min", most, build("Mul", build("Min", least, build.constant(1)), most))


def _shortfalls(build: Builder, exact: Port, sizes: Port, candidates: Sequence[list[int]]) -> Port:
    """From each exact size to the least of its candidates that holds it, or huge if none does."""
    count = max(map(len, candidates))
    places = np.array([np.resize(own, count) for own in candidates]).T
    gaps = build("Sub", build("Gather", sizes, build.constant(places)), exact)
    gaps = build("FloorMod", gaps, build.constant(2 * BUCKETS[-1]))  # negative ones become huge
    return build("ReduceMin", gaps, build.constant([0]), keep_dims=False)


def _pad(build: Builder, x: Port, amounts: Port) -> Port:
    return build("Pad", x, build.constant([0] * 4), amounts, pad_mode="constant")
