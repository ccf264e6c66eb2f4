"""Takes the nodes that join the new keys and values to a cache into the op."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.contraction import PRODUCTS
from fusion_pass.graph.shapes.sizes import product
from fusion_pass.graph.view import FLOAT32, HALVES, INT64, DType, Graph, Node, Value, normal_axis
from fusion_pass.match.scope import Scope
from fusion_pass.match.site import MAX_CHAIN, Site
from fusion_pass.match.steps.operands import depends_on, farthest
from fusion_pass.op.attention import Attention, Operand
from fusion_pass.op.step import extent_of, output_shapes


@dataclass(frozen=True)
class _Joint:
    """Where new rows meet a past."""

    past: Recipe
    new: Recipe
    whole: Recipe  # what they make together
    scatters: bool = False  # the new rows overwrite some of the past's, and do not follow them
    starts: Value | None = None


def with_cache(site: Site, scope: Scope) -> Site:
    """The site as it is, unless both K and V are a past with new rows."""
    graph, op = scope.graph, site.attention
    key, value = (_joint(scope, x) for x in (op.key, op.value))
    if op.has_cache or not key or not value or key.whole is value.whole:
        return site
    if len({(x.scatters, x.starts, x.past.dtype) for x in (key, value)}) > 1:
        return site
    new = Operand(key.new, op.key.layout), Operand(value.new, op.value.layout)
    if op.key.layout != op.value.layout:  # the op has one for both caches
        return site
    op = replace(
        op,
        key=farthest(scope, new[0], "bhjd"),
        value=farthest(scope, new[1], "bhje"),
        past_key=key.past,
        past_value=value.past,
        cache=op.key.layout,
    )
    if key.scatters:
        starts = per_sequence(graph, key.starts) if key.starts else recipe.size(0)
        op = replace(
            op,
            extent=extent_of(key.past.shape[op.cache.order.index("s")]),
            starts=starts,
        )
        if site.anchor.op == "Attention" and (lengths := site.anchor.optional(6)):
            op = replace(op, lengths=per_sequence(graph, lengths))
    joined = [x.whole.value for x in (key, value) if x.whole.value]
    if joined and depends_on(op, joined):
        return site
    presents = presents_of(site.anchor, op)
    replacements = list(site.replacements)
    for joint, present in zip((key, value), presents, strict=True):
        replacements = [(old, x.using(joint.whole, present)) for old, x in replacements]
        replacements += [(joint.whole.value, present)] if joint.whole.value else []
    return replace(site, attention=op, presents=presents, replacements=tuple(replacements))


def presents_of(anchor: Node, op: Attention[Recipe]) -> tuple[Recipe, ...]:
    """The recipes that stand for the op's present key and value."""
    assert op.past_key is not None
    _, *shapes = output_shapes(anchor.graph.facts, op.map(lambda x: x.shape))
    return tuple(recipe.result((anchor, i), op.past_key.dtype, x) for i, x in enumerate(shapes))


def per_sequence(graph: Graph, value: Value) -> Recipe:
    """A list of integers as int64 [batch, 1, 1, 1]."""
    x = recipe.cast(recipe.existing(graph, value), INT64)
    return recipe.reshape(x, (product(x.shape), 1, 1, 1))


def _joint(scope: Scope, x: Operand[Recipe]) -> _Joint | None:
    graph, tensor, axis = scope.graph, x.tensor, x.layout.order.index("s")
    if tensor.op == "Concat":  # as a stock attention node joins its own past
        is_joint = tensor.axis == axis and len(tensor.inputs) == 2
        return _Joint(tensor.inputs[0], tensor.inputs[1], tensor) if is_joint else None
    whole = tensor.value and (_before_cast(tensor.value, *HALVES) or tensor.value)
    node = whole and whole.producer
    if not whole or not node or node.graph is not graph or whole in scope.claimed:
        return None
    scatters = node.op == "TensorScatter" and node.attributes.get("mode", "linear") == "linear"
    if not scatters and (node.op != "Concat" or len(node.inputs) != 2):
        return None
    if normal_axis(node.attributes.get("axis", -2), len(tensor.shape)) != axis:
        return None
    if not _serves_one_site(whole):
        return None
    old = _uncopied(graph, node[0])
    is_cache = old.load is None and (old.producer is None or whole.is_output)
    new = node[1] if node[1].dtype == tensor.dtype else _before_cast(node[1], tensor.dtype)
    if (
        not is_cache
        or new is None
        or any(len(graph.shape(v)) != len(tensor.shape) for v in node.operands[:2])
    ):
        return None
    past, fresh, joined = (recipe.existing(graph, v) for v in (old, new, _as_output(graph, whole)))
    return _Joint(past, fresh, joined, scatters, node.optional(2))


def _serves_one_site(value: Value) -> bool:
    """Any other reader would have to wait for this op, which might be waiting for it."""
    for _ in range(MAX_CHAIN):
        copies = ("Identity", "Cast")
        readers = [x for x in value.readers if x.op not in copies or x.output.readers]
        if len(readers) != 1:
            return False
        if readers[0].op in PRODUCTS or readers[0].op.endswith("Attention"):
            return True
        value = readers[0].output
    return False


def _as_output(graph: Graph, value: Value) -> Value:
    """The output that is a plain copy of it, if it is not one itself."""
    copies = (x.output for x in value.readers if x.op in ("Identity", "Cast") and x.graph is graph)
    return next((x for x in (value, *copies) if x.is_output and x.dtype == value.dtype), value)


def _uncopied(graph: Graph, value: Value) -> Value:
    """From before any node that only copies it, as some exports join a past to an empty tensor."""
    while (node := value.producer) and node.op in ("Identity", "Concat"):
        parts = [x for x in node.operands if 0 not in graph.shape(x)]
        if len(parts) != 1:
            break
        value = parts[0]
    return value


def _before_cast(value: Value, *dtypes: DType) -> Value | None:
    """The input of a Cast between float32 and 16 bits, if it has one of these types."""
    node = value.producer
    if node is None or node.op != "Cast" or node[0].dtype not in dtypes:
        return None
    return node[0] if FLOAT32 in (value.dtype, node[0].dtype) else None
