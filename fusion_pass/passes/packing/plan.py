"""Describes the edit that packs a region's tokens."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial, reduce

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import Algebra
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import sources
from fusion_pass.graph.view import DATA_INPUTS, Graph, Node, Unknown, Value
from fusion_pass.passes.packing.assumptions import check
from fusion_pass.passes.packing.batch import Packer, as_matrix, from_tokens
from fusion_pass.passes.packing.keep import kept_tokens
from fusion_pass.passes.packing.padding import upstream
from fusion_pass.passes.packing.region import Region
from fusion_pass.passes.packing.sites import Family


@dataclass
class Plan:
    """The region's nodes keep their tensors, which then hold one sequence of the kept tokens."""

    region: Region
    sites: list[Node]
    keep: Recipe  # [batch, length]
    slots: Recipe
    inputs: dict[tuple[Node, int], Recipe] = field(default_factory=dict)  # what these read now
    outputs: dict[Value, Recipe] = field(default_factory=dict)  # the model's, padded again
    real: dict[Value, Recipe] = field(default_factory=dict)  # where each of those is specified
    # The Shape and CastLike nodes that must do without their last input.
    detached: set[Node] = field(default_factory=set)

    @property
    def read_by_keep(self) -> set[Value]:
        """For their data, or for a size."""
        sizes = (size for part in self.keep.walk() for size in (*part.shape, part.amount))
        return {*self.keep.values(), *(x for size in sizes for x in sources(size))}

    @property
    def before_keep(self) -> set[Node]:
        """Those of them that `keep` may depend on."""
        needed = upstream(self.read_by_keep, through_shapes=True)
        return {node for node in self.detached if node.output in needed}


def make_plan(
    graph: Graph, family: Family, region: Region, level: float, checks: Iterable[Recipe]
) -> Plan:
    """`checks` are masks of True that may fail the run.

    Raises Unknown if the tokens to keep are known only after they have been computed.
    """
    algebra, batch = Algebra(graph.facts), family.batch
    sites = [node for node in family.sites if node in region.nodes]
    inside = {x: tokens for own in region.nodes.values() for x, tokens in own.outputs.items()}
    entries = {
        (node, index): (recipe.existing(graph, node[index]), tokens)
        for node, own in region.nodes.items()
        for index, tokens in own.inputs.items()
        if node[index] not in inside
    }
    paddings = [family.paddings[site] for site in sites]
    real, keep = kept_tokens(algebra, paddings, region.readers.values(), level)
    if batch.is_checked:
        pairs = zip(batch.shape, keep.shape, strict=True)
        checks = [
            *checks,
            *(check(wide, n) for n, own in pairs if (wide := graph.facts.stretched([n, own])) != n),
        ]
    keep = batch.filled_by(reduce(partial(algebra, "And"), checks, keep), entries.values())
    packer = Packer(batch, keep)
    plan = Plan(region, sites, keep, packer.operand())

    def unpacked(value: Value, where: Recipe) -> Recipe:
        return packer.unpacked(recipe.existing(graph, value), inside[value], where)

    plan.inputs = {place: packer.packed(*entry) for place, entry in entries.items()}
    plan.inputs |= {(node, index): unpacked(node[index], keep) for node, index in region.readers}
    for value in (x for x in graph.outputs if x in inside):
        plan.outputs[value] = unpacked(value, as_matrix(real))
        sizes = [batch.size, batch.length, *[1] * len(inside[value].others(graph.shape(value)))]
        mask = recipe.reshape(recipe.expand(real, batch.shape), sizes)
        plan.real[value] = from_tokens(mask, inside[value])
    _detach(graph, plan)
    return plan


def _detach(graph: Graph, plan: Plan) -> None:
    """Frees what the region's results would otherwise give their sizes to."""
    later: set[Value] = set()
    for node in graph.nodes:
        inner = (x for body in node.subgraphs for x in body.all_nodes())
        reads = [x for own in (node, *inner) for x in own.operands]
        if node.op in DATA_INPUTS and reads[-1] in later and reads[-1].shape is not None:
            sizes = graph.shape(reads[-1]) if node.op == "Shape" else ()
            is_known = node.output.content is not None if sizes else node.output.dtype is not None
            if is_known and all(later.isdisjoint(sources(size)) for size in sizes):
                plan.detached.add(node)
                reads.pop()
            elif reads[-1].producer in plan.region.nodes:
                raise Unknown(f"{node} needs the padded tensor")
        if node in plan.region.nodes or not later.isdisjoint(reads):
            later.update(node.outputs)
    if not later.isdisjoint(plan.read_by_keep):
        raise Unknown("which tokens are needed is known only after the attention")
