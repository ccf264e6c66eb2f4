"""One site of a model, as two small models with the same inputs: before and after."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusion_pass.graph.idioms.editing import UNUSED
from fusion_pass.graph.kinds import draws_random_numbers
from fusion_pass.graph.shapes.contraction import PRODUCTS
from fusion_pass.graph.shapes.sizes import product
from fusion_pass.graph.view import Graph, Node, Value
from fusion_pass.match.site import Site
from fusion_pass.op.schema import spec_of
from fusion_pass.verify.subject import Subject

_COSTLY = PRODUCTS | {"Attention", "Conv", "ConvInteger", "MatMulInteger", "Softmax"}
_LARGE = 1 << 22  # elements; a larger constant is a weight, not a stored mask


@dataclass(frozen=True)
class Excerpt:
    """The fused model has the source's outputs in order, and then the op's query and key."""

    site: Site
    inputs: list[Value]
    operands: set[Value]  # the inputs that Q, K and V come from
    source: Subject
    fused: Subject
    op_name: str
    needs_more: bool  # the op reads sizes from tensors that the source's subgraph does not


def output_name(index: int) -> str:
    return f"fusion_pass/out{index}"


class Borders:
    """Mask construction is kept, back to the model's inputs. The rest of the network is not."""

    def __init__(self, view: Graph) -> None:
        self.values: dict[Any, Value] = {value.handle: value for value in view.inputs}
        self._costly: set[Value] = set()
        for node in view.all_nodes():
            self.values |= {v.handle: v for v in (*node.operands, *node.outputs)}
            if node.op not in ("Shape", UNUSED) and self._is_costly(node):
                self._costly.update(node.outputs)

    def _is_costly(self, node: Node) -> bool:
        if node.op in _COSTLY or "." in node.op or node.subgraphs or draws_random_numbers(node):
            return True
        sizes = [product(value.shape or ()) for value in node.operands if value.load]
        if node.op == "Gather" and any(isinstance(size, int) and size > _LARGE for size in sizes):
            return True
        return any(value in self._costly for value in node.operands)

    def of(self, site: Site) -> Border:
        inputs = site.attention.inputs.items()
        matrices = (x for name, x in inputs if spec_of(name).role in ("matrix", "cache"))
        operands = {value for x in matrices for value in x.values() if not value.load}
        return Border(operands, _own_values(site), self._costly)


@dataclass(frozen=True)
class Border:
    operands: set[Value]
    own: set[Value]
    costly: set[Value]

    def __contains__(self, value: Value) -> bool:
        """Whether a computed tensor is to be an input of the excerpt."""
        return value in self.operands or (value in self.costly and value not in self.own)


def _own_values(site: Site) -> set[Value]:
    """What the source computes between the tensors that the op reads and those that it replaces."""
    read = {value for x in site.attention.inputs.values() for value in x.values()}
    own: set[Value] = set()
    stack = [old for old, _ in site.replacements]
    while stack:
        value = stack.pop()
        if value not in own and value not in read and value.producer:
            own.add(value)
            node = value.producer
            stack += node.operands if node.op != "Shape" else []
    return own
