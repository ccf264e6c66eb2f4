"""FusionPassSDPA, our op in OpenVINO IR, as a stored format. docs/op.md is the specification."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from fusion_pass.errors import ModelError
from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.package import OvModel, OvNode, Port, ov
from fusion_pass.formats.openvino.types import dimensions, numpy_type
from fusion_pass.formats.openvino.walk import all_nodes, bodies, redirect
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.writer import Writer
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.view import FLOAT32, Node, Value
from fusion_pass.op import stored
from fusion_pass.op.attention import Attention, Operand
from fusion_pass.op.decomposition import decomposed
from fusion_pass.op.packed import repacked
from fusion_pass.op.step import unfolded

MARK = ["fusion_pass", "target"]  # in the model's rt_info
CPU_TARGET = "openvino-cpu"
_NUMBERS = ("scale", "softcap", "nan_guard")  # attributes of version 1 alone

Sizes = Sequence[int | None]


class FusionPassSDPA(ov.Op):  # type: ignore[misc]
    """OpenVINO takes the op's type from the name of this class."""

    def __init__(self, ports: Sequence[Port] | None = None, /, **attributes: str) -> None:
        to_be_read = dict.fromkeys(("op_version", *stored.NAMES, *_NUMBERS), "")
        self.stored = {"op_version": str(stored.VERSION), **attributes} if ports else to_be_read
        super().__init__(self, ports and list(ports))

    @classmethod
    def of(cls, attention: Attention[Port]) -> FusionPassSDPA:
        return cls(list(attention.inputs.values()), **stored.encode(attention))

    @property
    def attention(self) -> Attention[Port]:
        if self.stored["op_version"] not in ("1", str(stored.VERSION)):
            raise ModelError(stored.NEWER)
        try:
            if self.stored["op_version"] == "1":
                self.stored |= {"op_version": str(stored.VERSION), **_from_version_1(self.stored)}
            self.stored = {name: x for name, x in self.stored.items() if name not in _NUMBERS}
            return stored.decode(self.stored, self.input_values())
        except ValueError as error:
            raise ModelError(f"a FusionPassSDPA op is malformed: {error}") from error

    def become(self, attention: Attention[Port]) -> None:
        self.stored |= stored.encode(attention)
        self.set_arguments(list(attention.inputs.values()))

    def validate_and_infer_types(self) -> None:
        attention = self.attention
        shapes = _stored_sizes(attention.map(dimensions))
        likes = attention.query.tensor, attention.past_key, attention.past_value
        self.set_output_size(len(shapes))
        for index, (sizes, like) in enumerate(zip(shapes, filter(None, likes), strict=True)):
            self.set_output_type(index, like.get_element_type(), partial_shape(sizes))

    def clone_with_new_inputs(self, inputs: Sequence[Port]) -> FusionPassSDPA:
        return FusionPassSDPA(inputs, **self.stored)

    def visit_attributes(self, visitor: Any) -> bool:
        visitor.on_attributes(self.stored)
        return True


def _stored_sizes(op: Attention[Any]) -> list[Sizes]:
    """Of each output. A step may change the batch and the rows, so those are then left open."""
    if not op.has_step:
        return [op.output.stored(output_sizes(op))]
    query, key, value = map(logical_sizes, op.matrices)
    presents = (op.cache.stored([None, x[1], None, x[3]]) for x in (key, value) if op.has_cache)
    return [op.output.stored([None, query[1], None, value[3]]), *presents]


def in_view(node: Node) -> Attention[Value]:
    values = {value.handle: value for value in node.operands}
    attention: Attention[Port] = node.handle.attention
    return attention.map(values.__getitem__)


def adopt_foreign_ops(model: OvModel) -> None:
    """A core with our extension reads its own class of the op."""
    for node in list(all_nodes(model)):
        if node.get_type_name() == FusionPassSDPA.__name__ and not isinstance(node, FusionPassSDPA):
            own = FusionPassSDPA(node.input_values(), **node.get_attributes())
            own.set_friendly_name(node.get_friendly_name())
            for old, new in zip(node.outputs(), own.outputs(), strict=True):
                redirect(old, new)


def _from_version_1(old: Mapping[str, str]) -> dict[str, str]:
    layouts = [text.partition(":")[::2] for text in old["layouts"].split()]
    terms = (text.split(",") for text in old["terms"].split())
    return stored.from_version_1(old["inputs"], layouts, terms, **{x: old[x] for x in _NUMBERS})


def unfused(build: Builder, attention: Attention[Port]) -> list[Port]:
    """What a device without our kernel runs in place of the op."""
    facts = Facts()
    recipes = attention.map(
        lambda x: recipe.outside(
            facts, x, numpy_type(x.get_element_type()) or FLOAT32, dimensions(x) or ()
        )
    )
    plain, presents = unfolded(facts, recipes)
    output = recipe.cast(
        repacked(facts, recipes, decomposed(facts, plain)), plain.query.tensor.dtype
    )
    return list(map(Writer(build, may_be_empty=True).write, (output, *presents)))


def target_of(model: OvModel) -> str | None:
    """That of the last fusion."""
    return model.get_rt_info(MARK).astype(str) if model.has_rt_info(MARK) else None


def fused_ops(model: OvModel) -> Iterator[OvNode]:
    return (node for node in all_nodes(model) if isinstance(node, FusionPassSDPA))


def set_precisions(model: OvModel, modes: Mapping[str, str]) -> None:
    for node in fused_ops(model):
        mode = modes.get(node.get_friendly_name(), node.stored["softmax_precision"])
        node.stored["softmax_precision"] = mode


def expand(model: OvModel, spell: Callable[[Builder, Attention[Port]], Sequence[Port]]) -> None:
    """Puts what `spell` builds in the place of each op."""

    def visit(body: OvModel, build: Builder) -> None:
        for node in body.get_ordered_ops():
            for inner in bodies(node):
                visit(inner, build.another())
            if isinstance(node, FusionPassSDPA):
                for old, new in zip(node.outputs(), spell(build, node.attention), strict=True):
                    redirect(old, new)
                node.set_arguments([])  # it is never freed, and would keep the weights alive

    visit(model, Builder(node.get_friendly_name() for node in all_nodes(model)))
    model.validate_nodes_and_infer_types()


def partial_shape(sizes: Sizes) -> Any:
    return ov.PartialShape([-1 if size is None else size for size in sizes])


def logical_sizes(operand: Operand[Any]) -> Sizes:
    """Batch, heads, sequence and features, given an operand that holds its stored sizes."""
    rank = 3 if operand.layout.merged_heads else 4
    sizes = operand.tensor or [None] * rank
    if len(sizes) != rank:
        raise ModelError("a FusionPassSDPA op has an operand of the wrong rank")
    return operand.layout.logical(sizes, lambda size, heads: size and size // heads)


def output_sizes(attention: Attention[Any], *, padded: bool = False) -> Sizes:
    """Batch, heads, queries and features. If `padded`, the inputs' rows need not agree."""
    query, key, value = map(logical_sizes, attention.matrices)
    extras = [(*[1] * 4, *sizes)[-4:] for sizes in attention.extras]
    rows = [sizes[2] for sizes in (query, *extras)]
    if padded:
        rows = [None if None in rows else 0 if 0 in rows else max(cast(list[int], rows))]
    batch = _broadcast([sizes[0] for sizes in (query, key, value, *extras)])
    return [batch, query[1], _broadcast(rows), value[3]]


def _broadcast(sizes: Sizes) -> int | None:
    known = set(sizes) - {None, 1}
    if len(known) > 1:
        raise ModelError("the inputs of a FusionPassSDPA op do not broadcast together")
    return known.pop() if known else None if None in sizes else 1
