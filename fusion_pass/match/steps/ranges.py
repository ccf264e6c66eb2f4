"""Reads Q, K and V as ranges of heads in one tensor, where they would otherwise be cut from it."""

from __future__ import annotations

from dataclasses import replace

from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import static
from fusion_pass.match.scope import Scope
from fusion_pass.match.site import Site
from fusion_pass.op.attention import Layout, Operand


def with_ranges(site: Site, scope: Scope) -> Site:
    query, key, value = matrices = tuple(map(_uncut, site.attention.matrices))
    if matrices == site.attention.matrices:
        return site
    return replace(site, attention=replace(site.attention, query=query, key=key, value=value))


def _uncut(x: Operand[Recipe]) -> Operand[Recipe]:
    cut, heads = x.tensor, x.layout.merged_heads
    if cut.op != "Slice" or cut.axis != 2 or not heads or x.layout.heads:
        return x
    width = static(cut.shape[2]) // heads
    start, total = static(cut.amount), static(cut.inputs[0].shape[2])
    if not width or start % width or total % width:
        return x
    return Operand(cut.inputs[0], Layout(x.layout.order, total // width, start // width, heads))
