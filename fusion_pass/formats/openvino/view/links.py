"""For packing: along which axes the ops that only OpenVINO has treat each position by itself."""

from __future__ import annotations

from fusion_pass.graph.view import Node, Unknown
from fusion_pass.passes.packing.links import Links, aligned, links


def _own(*ops: str) -> list[str]:
    return [f"openvino.{op}" for op in ops]


@links(
    *_own("Elu", "FakeConvert", "FakeQuantize", "HSigmoid", "HSwish", "IsFinite"),
    *_own("Mish", "Round", "Sign", "SoftPlus", "SoftSign", "SquaredDifference", "Swish"),
)
def _elementwise(node: Node) -> Links:
    if node.attributes.get("auto_broadcast", "numpy") not in ("numpy", "none"):
        raise Unknown
    return aligned(node)


@links(*_own("MVN", "NormalizeL2", "Split", "VariadicSplit"))
def _along_given_axes(node: Node) -> Links:
    if len(node.inputs) < 2 or not (axes := node.integers("axes", 1)):
        raise Unknown
    return aligned(node, [0], axes)
