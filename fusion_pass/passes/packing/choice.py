"""Chooses what to pack in a fused model, and says why the rest is not packed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.view import Graph, Node, Unknown, Value
from fusion_pass.op.attention import Attention
from fusion_pass.passes.packing.assumptions import assume
from fusion_pass.passes.packing.links import ALL_PRODUCTS, DYNAMIC_RANGE
from fusion_pass.passes.packing.padding import DECLARED, PROVED, upstream
from fusion_pass.passes.packing.plan import Plan, make_plan
from fusion_pass.passes.packing.region import find_region
from fusion_pass.passes.packing.sites import families

Ops = Mapping[Node, Attention[Value]]


@dataclass(frozen=True)
class Choice:
    plans: list[Plan]  # one for each padded batch; no two share a node
    obstacle: str | None  # for the last op with a padding mask that is in none
    facts: Facts  # that hold in every run which passes the plans' checks
    has_checks: bool

    @property
    def sites(self) -> list[Node]:
        return [site for plan in self.plans for site in plan.sites]

    @property
    def requantises(self) -> bool:
        return any(node.op in DYNAMIC_RANGE for plan in self.plans for node in plan.region.nodes)


def choose(graph: Graph, ops: Ops, *, unspecified: bool) -> Choice:
    """With the fewest assumptions that pack the most."""
    choice, proved = _choose(graph, ops, None, unspecified), graph.facts
    tried = []
    for named_axes in range(3):
        graph.facts = Facts(proved)
        if choice.obstacle and (checks := assume(graph, ops, named_axes)) not in tried:
            tried.append(checks)
            other = _choose(graph, ops, checks, unspecified)
            if len(other.sites) > len(choice.sites) or not (choice.plans or other.plans):
                choice = other
    graph.facts = proved
    return choice


def _choose(graph: Graph, ops: Ops, checks: list[Recipe] | None, unspecified: bool) -> Choice:
    """With `checks` of None, nothing may be assumed."""
    level = DECLARED if unspecified else PROVED
    found, refused = families(graph, ops, level)
    plans: list[Plan] = []
    reasons = {**refused}
    for family in found:
        family.batch = replace(family.batch, is_checked=checks is not None)
        region = find_region(graph, family.batch, family.sites, refused, unspecified=unspecified)
        reasons |= {
            site: region.left_out[site] for site in family.sites if site not in region.nodes
        }
        if not region.nodes:
            continue
        try:
            plan = make_plan(graph, family, region, level, checks or ())
            if any(_meets(plan, other) or _meets(other, plan) for other in plans):
                raise Unknown("its tensors meet those of another padded batch")
            plans.append(plan)
        except Unknown as reason:
            reasons |= dict.fromkeys(region.nodes, str(reason))
    obstacle = next((reasons[x] for x in reversed([*ops]) if x in reasons), None)
    return Choice(plans, obstacle, graph.facts, bool(plans) and checks is not None)


def _meets(one: Plan, other: Plan) -> bool:
    """Whether the first changes a node of the second, or needs one to tell which tokens to keep."""
    own = {*one.region.nodes, *(node for node, _ in one.inputs)}
    own |= {x.producer for x in upstream(one.keep.values()) if x.producer}
    return not own.isdisjoint(other.region.nodes)


def notes(graph: Graph, ops: Ops, choice: Choice, *, unspecified: bool) -> list[str]:
    """For the report."""
    found = [f"{_share(graph, ops, choice)} skip the padded tokens"] if choice.plans else []
    if choice.requantises:
        found.append("dynamic quantisation takes its range from the real tokens alone")
    if any(plan.outputs for plan in choice.plans):
        found.append("their outputs hold zeros at the padded positions")
    if choice.has_checks:
        found.append("each run now checks that the inputs agree in batch and length")
    if choice.obstacle:
        start = "the rest computes" if choice.plans else "the model still computes"
        found.append(f"{start} the padded tokens, since {choice.obstacle}")
    elif unspecified and not choice.plans:
        found.append("there is nothing to pack, since no site has a mask for its keys alone")
    if choice.obstacle and not unspecified:
        more = choose(graph, ops, unspecified=True)
        if len(more.sites) > len(choice.sites):
            found.append(
                f"with --unspecified-padding, {_share(graph, ops, more)} would skip them, "
                "and so take about half the time on a batch that is half padding"
            )
    return found


def _share(graph: Graph, ops: Ops, choice: Choice) -> str:
    products = {node for node in graph.nodes if node.op in ALL_PRODUCTS}
    packed = sum(node in products for plan in choice.plans for node in plan.region.nodes)
    return (
        f"{len(choice.sites)} of {len(ops)} sites and {packed} of {len(products)} matrix products"
    )
