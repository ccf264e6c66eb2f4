"""Decides which tokens stay in, and describes the edit that packs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import FALSE, HEAD, QUERY, Algebra
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import product, sources
from fusion_pass.graph.view import BOOL, DATA_INPUTS, Graph, Node, Unknown, Value
from fusion_pass.op.decomposition import number
from fusion_pass.op.packed import ABSENT, places
from fusion_pass.passes.packing.batch import Batch, anywhere, from_tokens, padded, slots_of
from fusion_pass.passes.packing.padding import Levels, Padding
from fusion_pass.passes.packing.region import Region
from fusion_pass.passes.packing.sites import Family


@dataclass
class Plan:
    """The region's nodes keep their tensors, which then hold one sequence of the kept tokens."""

    region: Region
    sites: list[Node]
    slots: Recipe
    inputs: dict[tuple[Node, int], Recipe] = field(default_factory=dict)  # what these read now
    outputs: dict[Value, Recipe] = field(default_factory=dict)  # the model's, padded again
    real: dict[Value, Recipe] = field(default_factory=dict)  # where each of those is specified
    # The Shape and CastLike nodes that must do without their last input.
    detached: set[Node] = field(default_factory=set)


def make_plan(
    graph: Graph, family: Family, region: Region, levels: Levels, checks: Iterable[Recipe]
) -> Plan:
    """`checks` are masks of True that may fail the run.

    Raises Unknown if the tokens to keep are known only after they have been computed.
    """
    algebra, batch = Algebra(graph.facts), family.batch
    sites = [node for node in family.sites if node in region.nodes]
    paddings = [family.paddings[site] for site in sites]
    real, keep = _tokens(algebra, batch, paddings, region.readers.values(), levels)
    keep = reduce(partial(algebra, "And"), checks, keep)
    plan = Plan(region, sites, slots_of(algebra, keep))
    count = graph.facts.axis(Value("", None), 0)  # which no node needs to compute
    kept = places(keep, count)
    inside = {x: tokens for own in region.nodes.values() for x, tokens in own.outputs.items()}

    def unpack(value: Value, slots: Recipe) -> Recipe:
        whole, tokens = recipe.existing(graph, value), inside[value]
        return padded(whole.remade((), tokens.resized(whole.shape, count)), tokens, slots)

    for node, own in region.nodes.items():
        for index, tokens in own.inputs.items():
            if node[index] not in inside:
                whole = recipe.existing(graph, node[index])
                plan.inputs[node, index] = batch.packed(whole, tokens, kept)
    for node, index in region.readers:
        plan.inputs[node, index] = unpack(node[index], plan.slots)
    for value in (x for x in graph.outputs if x in inside):
        plan.outputs[value] = unpack(value, algebra("Where", real, plan.slots, ABSENT))
        sizes = [batch.size, batch.length, *[1] * len(inside[value].others(graph.shape(value)))]
        mask = recipe.reshape(recipe.expand(real, batch.shape), sizes)
        plan.real[value] = from_tokens(mask, inside[value])
    _detach(graph, plan, keep)
    return plan


def _tokens(
    algebra: Algebra,
    batch: Batch,
    paddings: Sequence[Padding],
    read: Iterable[Recipe],
    levels: Levels,
) -> tuple[Recipe, Recipe]:
    """The real tokens, and all those that stay in.

    A query that sees no clear key may attend to the padding, so its whole sequence stays in.
    """
    either = partial(algebra, "Or")
    gains = dict.fromkeys(x.gain for x in paddings)
    above = [anywhere(algebra, algebra("Less", number(levels.hidden), x), HEAD) for x in gains]
    dim = [algebra("Not", algebra("Less", number(levels.clear), x)) for x in gains]
    real, unclear = reduce(either, above), reduce(either, (anywhere(algebra, x, HEAD) for x in dim))
    needed = reduce(either, (x for x in dict.fromkeys(read) if x is not real), real)
    if algebra("Not", unclear) is needed:
        is_whole = FALSE
    elif any(x.is_banded for x in paddings):
        is_whole = anywhere(algebra, algebra("And", needed, unclear))
    else:
        is_blind = algebra("Not", anywhere(algebra, algebra("Not", unclear)))
        is_whole = algebra("And", anywhere(algebra, needed), is_blind)
    for offset in dict.fromkeys(offset for x in paddings for offset in x.offsets):
        is_shifted = anywhere(algebra, anywhere(algebra, algebra.cast(offset, BOOL), QUERY), HEAD)
        is_whole = either(is_whole, is_shifted)
    keep = either(needed, is_whole)
    # Not every op takes an empty tensor.
    is_empty = algebra(
        "Not", anywhere(algebra, recipe.reshape(keep, [1, 1, 1, product(keep.shape)]))
    )
    return real, recipe.expand(either(keep, is_empty), batch.shape)


def _detach(graph: Graph, plan: Plan, keep: Recipe) -> None:
    """Frees what the region's results would otherwise give their sizes to."""
    later: set[Value] = set()
    for node in graph.nodes:
        inner = (x for body in node.subgraphs for x in body.all_nodes())
        reads = [x for own in (node, *inner) for x in own.operands]
        if node.op in DATA_INPUTS and reads[-1] in later and reads[-1].shape is not None:
            sizes = graph.shape(reads[-1]) if node.op == "Shape" else ()
            if all(later.isdisjoint(sources(size)) for size in sizes):
                plan.detached.add(node)
                reads.pop()
            elif reads[-1].producer in plan.region.nodes:
                raise Unknown(f"{node} needs the padded tensor")
        if node in plan.region.nodes or not later.isdisjoint(reads):
            later.update(node.outputs)
    sizes = tuple(size for part in keep.walk() for size in (*part.shape, part.amount))
    if not later.isdisjoint({*keep.values(), *(x for size in sizes for x in sources(size))}):
        raise Unknown("which tokens are needed is known only after the attention")
