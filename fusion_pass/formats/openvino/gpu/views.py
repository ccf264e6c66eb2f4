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

import numpy as np

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.gpu.buckets import Measured
from fusion_pass.formats.openvino.package import OvNode, Port
from fusion_pass.op.attention import Attention


class Use(NamedTuple):
    """Which of a kernel's tensors are views."""

    inputs: tuple[int, ...]
    output: bool


class Views:
    def __init__(self, build: Builder, attention: Attention[Port], sizes: Measured) -> None:
        self._build, self._sizes, self._layouts = build, sizes, attention.layouts
        is_kept = np.ones(sizes.is_open.shape, bool)  # the batch gets the 0
        batches = [x.order.index("b") for x in self._layouts[:3]] + [0] * (len(is_kept) - 3)
        is_kept[range(len(is_kept)), batches] = False
        rounded = build("Add", sizes.shapes, sizes.shortfalls)
        self._patterns = build("Mul", rounded, build.constant(is_kept.ravel()))

    def of_input(self, x: Port, number: int) -> Port:
        """Merged heads are split too."""
        pattern = self._build.pick(self._patterns, range(4 * number, 4 * number + 4))
        return self._build("Reshape", x, pattern)

    def of_output(self, x: Port) -> Port:
        """With the true number of queries."""
        build, (query, _, value, output) = self._build, self._layouts
        table = build.join(self._patterns, self._sizes.queries)
        logical = [*query.to_logical[:2], self._sizes.is_open.size, 8 + value.to_logical[3]]
        return build("Reshape", x, build.pick(table, [logical[n] for n in output.to_stored]))


def are_intact(compiled: Any, uses: Mapping[str, Use]) -> bool:
    """Whether the plugin has left each view next to its kernel. It may move an op past a Reshape,
    or convert a type there. `uses` has the kernels' nodes by name."""
    if not uses:
        return True
    found = set()
    for node in compiled.get_runtime_model().get_ops():
        if use := uses.get(name := node.get_friendly_name()):
            near = [node.input_value(number).get_node() for number in use.inputs]
            near += [x.get_node() for x in node.output(0).get_target_inputs() if use.output]
            if all(map(_is_view, near)):
                found.add(name)
    return found == uses.keys()


def _is_view(node: OvNode) -> bool:
    return bool(node.get_rt_info()["layerType"].value == "Reshape" and node.get_input_size() == 2)
