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


def viewed(build: Builder, x: Port, number: int, sizes: Measured) -> Port:
    """An input, or after the last of those the output. Merged heads are split too."""
    return build("Reshape", x, four_of(build, sizes.rounded, number))


def are_intact(compiled: Any, uses: Mapping[str, Use]) -> bool:
    """Whether each view is still one, and next to its kernel. The plugin may move an op past a
    Reshape, or convert a type there. `uses` has the kernels' nodes by name."""
    if not uses:
        return True
    found = set()
    for node in compiled.get_runtime_model().get_ops():
        if use := uses.get(name := node.get_friendly_name()):
            makers = {x.get_node().get_friendly_name(): x.get_node() for x in node.input_values()}
            near = [makers[own] for own in use.inputs if own in makers]
            near += [x.get_node() for x in node.output(0).get_target_inputs() if use.output]
            if makers.keys() >= use.inputs and all(map(_is_view, near)):
                found.add(name)
    return found == uses.keys()


def _is_view(node: OvNode) -> bool:
    return _layer(node) == "Reshape" and node.get_input_size() == 2 and not _reads_gaps(node)


def _reads_gaps(view: OvNode) -> bool:
    """A Reshape of a tensor with gaps is a copy, whose kernel the plugin builds for every length.

    A cache has room to grow. A part of a Split stays in its whole, unless a view reads it directly.
    """
    source = first = view.input_value(0).get_node()
    while _layer(source) == "Reshape" and source.get_input_size():
        source = source.input_value(0).get_node()
    return _layer(source) == "kv_cache" or (_layer(source) == "Crop" and source is not first)


def _layer(node: OvNode) -> str:
    return str(node.get_rt_info()["layerType"].value)
