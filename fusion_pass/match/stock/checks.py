"""What must hold of any stock attention node before it is read."""

from __future__ import annotations

import math
from collections.abc import Collection

from fusion_pass.graph.view import Node, Value
from fusion_pass.match.site import Refusal


def is_used(value: Value) -> bool:
    return bool(value.consumers) or value.is_output


def require_readable(node: Node, understood: Collection[str]) -> None:
    """`understood` lists its attributes. A later release may add one that changes the result."""
    if unknown := sorted(node.attributes.keys() - understood):
        raise Refusal(f'it has the attribute "{unknown[0]}", which this release does not know')
    if any(map(is_used, node.outputs[3:])):
        raise Refusal(f'its score matrix is also the output "{node.outputs[3].name}"')
    if not math.isfinite(node.attributes.get("scale", 0.0) + node.attributes.get("softcap", 0.0)):
        raise Refusal("its scale or its cap is not finite")
