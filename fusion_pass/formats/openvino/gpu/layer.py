"""Puts our OpenCL kernel in the place of an op, as a custom layer of the GPU plugin."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.gpu import tiles as tiling
from fusion_pass.formats.openvino.gpu.buckets import (
    BUCKETS,
    Measured,
    cut,
    in_order,
    measured,
    padded,
)
from fusion_pass.formats.openvino.gpu.proofs import Proofs
from fusion_pass.formats.openvino.gpu.source import ACCEPTS, SIZES, Role, kernel_source, work_size
from fusion_pass.formats.openvino.gpu.variant import Variant, op_class, share_count
from fusion_pass.formats.openvino.gpu.views import Use, copied, viewed
from fusion_pass.formats.openvino.layouts import merge_heads, split_heads, with_four_axes
from fusion_pass.formats.openvino.op import Sizes, expand, logical_sizes, output_sizes
from fusion_pass.formats.openvino.package import OvModel, OvNode, Port
from fusion_pass.formats.openvino.types import dimensions
from fusion_pass.op.attention import Attention, Layout, Operand
from fusion_pass.op.features import require

_SHARES_FOR_EACH_UNIT = 32


class Kernels:
    """The variants that one model needs on one device."""

    def __init__(self, limits: tiling.Limits, proofs: Proofs, *, views: bool) -> None:
        self._limits, self._proofs, self._views = limits, proofs, views
        self._enough_shares = _SHARES_FOR_EACH_UNIT * limits.compute_units
        self.variants: dict[Variant, type] = {}
        self.uses: dict[str, Use] = {}  # of views, by the names of the nodes
        self._nodes: list[OvNode] = []
        self._measured: dict[Any, Measured] = {}

    def call(self, build: Builder, attention: Attention[Port]) -> Port:
        """Rounds the inputs' lengths up, runs the kernel, and gives the output its true length."""
        require(attention, ACCEPTS, "the OpenCL kernel")
        proof, plain = self._proofs.of(attention), _with_four_axes(build, attention)
        # Layers mostly have the same sizes, and the plugin takes time for every node.
        key = build, proof.sizes or object()
        sizes = self._measured[key] = self._measured.get(key) or measured(build, plain)
        views = self._views and proof.may_view and bool(sizes.is_open.any())

        inputs = list(in_order(plain).values())
        opened = [n for n, axes in enumerate(sizes.is_open) if axes.any()]
        for n in opened:
            if views:  # which split merged heads too
                x = attention.matrices[n].tensor if n < SIZES else inputs[n]
                inputs[n] = viewed(build, x, n, sizes)
            else:
                inputs[n] = padded(build, inputs[n], n, sizes)

        shape = output_sizes(plain.map(dimensions), padded=True)
        reshaped = tuple(map(_number, opened)) if views else ()
        inputs.insert(SIZES, sizes.table)
        names = frozenset(inputs[n].get_node().get_friendly_name() for n in reshaped)
        use = Use(names, views and shape[2] is None, proof.may_be_empty)
        is_split = proof.may_split and self._may_share(shape, plain)
        if is_split:
            first = use._replace(output=False)
            inputs.append(self._launch(build, plain, inputs, Role.FIRST, reshaped, first))
        role = Role.SECOND if is_split else Role.ALONE
        output = self._launch(build, plain, inputs, role, reshaped, use)
        if not views:
            output = cut(build, output, plain.output.order.index("s"), sizes)
            return merge_heads(build, output, attention.output)
        # The views hide even the fixed sizes, which the rest of the model may need.
        known = [size or 0 for size in attention.output.stored(shape)]
        known[-1] = known[-1] or -bool(attention.output.merged_heads)
        output = viewed(build, output, len(sizes.is_open), sizes) if use.output else output
        output = build("Reshape", output, build.constant(known))
        return copied(build, output, len(sizes.is_open), sizes) if proof.is_output else output

    def _may_share(self, output: Sizes, op: Attention[Port]) -> bool:
        batch, heads, queries, _ = output
        keys = logical_sizes(op.map(dimensions).key)[2]
        count = (batch or 1) * (heads or 1)
        return share_count(count, queries or 1, keys or BUCKETS[-1], self._enough_shares) > 0

    def _launch(
        self,
        build: Builder,
        op: Attention[Port],
        inputs: Sequence[Port],
        role: Role,
        reshaped: tuple[int, ...],
        use: Use,
    ) -> Port:
        variant = self._variant(op, role, reshaped)
        if variant not in self.variants:
            self.variants[variant] = op_class(variant, self._nodes)
        # The plugin copies the node's name into the source, so it must be one of ours.
        output = build.named(self.variants[variant](inputs), "SDPA")
        if reshaped:
            self.uses[output.get_node().get_friendly_name()] = use
        return output

    def _variant(self, op: Attention[Port], role: Role, reshaped: tuple[int, ...]) -> Variant:
        sizes, limits = op.map(dimensions), self._limits
        depth, width = (logical_sizes(x)[3] for x in (sizes.query, sizes.value))
        tiles = tiling.choose(limits, depth, width, len(op.inputs) - SIZES)
        numbered = op.with_inputs({name: _number(n) for n, name in enumerate(in_order(op))})
        source = kernel_source(numbered, tiles, limits, role, views=bool(reshaped))
        work = work_size(numbered, tiles, role)
        return Variant(numbered, source, work, tiles.items, role, self._enough_shares, reshaped)

    def release(self) -> None:
        """OpenVINO never frees an op written in Python, so those of a model that has been
        compiled let go of their inputs, and with them of the weights."""
        for node in self._nodes:
            node.set_arguments([])


@contextmanager
def kernels_in(model: OvModel, limits: tiling.Limits, *, views: bool = False) -> Iterator[Kernels]:
    """Replaces the model's ops by calls of the kernel. The model is of no use afterwards.

    With `views`, the caller must check that they are intact in the compiled model.
    """
    kernels = Kernels(limits, Proofs(model), views=views)
    try:
        expand(model, lambda build, attention: [kernels.call(build, attention)])
        yield kernels
    finally:
        kernels.release()


def _number(place: int) -> int:
    """An input's among the kernel's, which has the table of sizes after V."""
    return place + (place >= SIZES)


def _with_four_axes(build: Builder, attention: Attention[Port]) -> Attention[Port]:
    query, key, value = (
        Operand(split_heads(build, x), Layout(x.layout.order)) for x in attention.matrices
    )
    output = Layout(attention.output.order)
    plain = replace(attention, query=query, key=key, value=value, output=output)
    return plain.map(lambda x: with_four_axes(build, x))
