"""Gives tensors the shapes of their buckets without copying them.

OpenVINO does not check the number of elements in a Reshape whose pattern has a 0, and the GPU
plugin runs a Reshape by giving the same memory a new shape. The kernel finds the elements by their
true sizes, so it must be the only reader or writer of such a view: `are_intact` checks that.

No size in a pattern can be foreseen. With fewer than two such sizes, OpenVINO would work out the
pattern for itself, from the number of elements.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.gpu.buckets import Measured, four_of
from fusion_pass.formats.openvino.package import OvNode, Port


class Use(NamedTuple):
    """The views round one launch of a kernel."""

    inputs: frozenset[str]  # by name, as a compiled model leaves out the constant inputs
    output: bool
    may_be_empty: bool  # then only the caller's own tensors have memory to view


def viewed(build: Builder, x: Port, number: int, sizes: Measured) -> Port:
    """An input, or after the last of those the output. Merged heads are split too."""
    return build("Reshape", x, four_of(build, sizes.rounded, number))


def copied(build: Builder, x: Port, number: int, sizes: Measured) -> Port:
    """For an output of the model. The plugin crashes if one is a Reshape of another tensor, and two
    requests take turns. This pads it with nothing, which the plugin cannot foresee."""
    rank = len(x.get_partial_shape())
    nothing = build.pick(sizes.shortfalls, range(4 * number, 4 * number + rank))
    return build("Pad", x, build.constant([0] * rank), nothing, pad_mode="constant")


def are_intact(compiled: Any, uses: Mapping[str, Use]) -> bool:
    """`uses` has the kernels' nodes by name."""
    if not uses:
        return True
    nodes = {x.get_friendly_name(): x for x in compiled.get_runtime_model().get_ops()}
    return all(name in nodes and _is_intact(nodes[name], use) for name, use in uses.items())


def _is_intact(kernel: OvNode, use: Use) -> bool:
    """Whether each view is still next to its kernel, as the plugin may move an op past a Reshape or
    convert a type there; and whether it is still no copy."""
    makers = {x.get_node().get_friendly_name(): x.get_node() for x in kernel.input_values()}
    if not makers.keys() >= use.inputs:
        return False
    before = [makers[name] for name in use.inputs]
    if not all(map(_is_view, before + _readers(kernel) * use.output)):
        return False
    if use.may_be_empty and any(_layer(_source(view)) != "Input" for view in before):
        return False  # such as a conversion to float16
    return not any(map(_reads_gaps, before)) and not _is_convolved(kernel)


def _is_view(node: OvNode) -> bool:
    return _layer(node) == "Reshape" and node.get_input_size() == 2


def _reads_gaps(view: OvNode) -> bool:
    """A Reshape of a tensor with gaps is a copy, whose kernel the plugin builds for every length.

    A cache has room to grow. A part of a Split stays in its whole, unless a view reads it directly.
    """
    source = _source(view)
    is_part = _layer(source) == "Crop" and _layer(view.input_value(0).get_node()) != "Crop"
    return is_part or _layer(source) == "kv_cache" or _is_convolved(source)


def _is_convolved(node: OvNode) -> bool:
    """A convolution's input has gaps, as it is stored with a margin."""
    return any(
        _layer(x).lower().endswith("convolution")
        or (_layer(x) in ("Reshape", "Reorder") and _is_convolved(x))
        for x in _readers(node)
    )


def _source(view: OvNode) -> OvNode:
    while _layer(view) == "Reshape" and view.get_input_size():
        view = view.input_value(0).get_node()
    return view


def _readers(node: OvNode) -> list[OvNode]:
    return [x.get_node() for output in node.outputs() for x in output.get_target_inputs()]


def _layer(node: OvNode) -> str:
    return str(node.get_rt_info()["layerType"].value)
