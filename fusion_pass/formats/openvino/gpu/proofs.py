"""What a model's graph proves about the sizes of its ops, which spares nodes and copies."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from fusion_pass.formats.openvino.op import in_view
from fusion_pass.formats.openvino.package import OvModel, Port
from fusion_pass.formats.openvino.view.reader import read_view
from fusion_pass.graph.names import IR_OP
from fusion_pass.graph.shapes.facts import vanishes_with
from fusion_pass.graph.view import Node, Value
from fusion_pass.op.attention import Attention

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


class Proof(NamedTuple):
    # Equal for two ops only if their sizes are, the batch aside, and OpenVINO knows the same ones.
    sizes: Hashable | None = None
    may_split: bool = True  # one query may meet many keys
    # Not if the plugin may make an empty input, which has no memory to view. Nor where `are_intact`
    # is sure to fail: over a stored cache, or in an If or a loop, whose nodes it cannot see.
    may_view: bool = False
    may_be_empty: bool = True  # K and V, while there are queries
    is_output: bool = False  # the model's, but for its shape


class Proofs:
    def __init__(self, model: OvModel) -> None:
        view = read_view(model)
        self._found = {
            _key(x.handle.attention): _proof(x, is_nested=x.graph is not view)
            for x in view.all_nodes()
            if x.op == IR_OP
        }

    def of(self, attention: Attention[Port]) -> Proof:
        return self._found.get(_key(attention), Proof())


def _key(attention: Attention[Port]) -> Hashable:
    return attention.layouts, *attention.inputs.items()


def _proof(node: Node, *, is_nested: bool) -> Proof:
    facts, op = node.graph.facts, in_view(node)
    shapes = {name: x.shape for name, x in op.inputs.items() if x.shape is not None}
    if len(shapes) < len(op.inputs):
        return Proof()
    queries, keys = (
        facts.resolve(shapes[name][layout.order.index("s")])
        for name, layout in zip(("query", "key"), op.layouts, strict=False)
    )
    has_keys = facts.at_least(keys, 1) or facts.at_least(keys, queries)
    given = (x for x in op.inputs.values() if not all(isinstance(n, int) for n in x.shape or ()))
    may_be_empty = not (has_keys or vanishes_with(queries, keys))
    has_memory = not may_be_empty or not any(_unshaped(x).producer for x in given)
    batches = [x.order.index("b") for x in op.layouts[:3]]
    batches += [len(shape) - 4 for shape in list(shapes.values())[3:]]
    sizes = tuple(
        (name, x.declared, *(size for axis, size in enumerate(shapes[name]) if axis != batch))
        for (name, x), batch in zip(op.inputs.items(), batches, strict=True)
    )
    is_stored = any(x.op == "Assign" for x in _unshaped(op.key.tensor).consumers)
    may_view = has_memory and not (is_nested or is_stored)
    return Proof(
        (op.layouts, sizes), queries != keys, may_view, may_be_empty, _is_output(node.output)
    )


def _is_output(value: Value) -> bool:
    reshapes = (x for x in value.readers if x.op in _RESHAPES)
    return value.is_output or any(_is_output(x.output) for x in reshapes)


def _unshaped(value: Value) -> Value:
    while value.producer and value.producer.op in _RESHAPES:
        value = value.producer[0]
    return value
