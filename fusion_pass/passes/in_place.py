"""Lets a plain decoder keep its past and its present in one buffer.

Such a buffer is longer than the past that it holds, so its shape no longer says how many tokens
came before. The attention mask does: it has a column for each token, old or new.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusion_pass.errors import OptionError
from fusion_pass.graph.shapes.sizes import Size, sources
from fusion_pass.graph.view import Graph, Node, Value
from fusion_pass.match.layouts.axes import RESHAPES
from fusion_pass.match.site import Site
from fusion_pass.op.layouts import sizes_of
from fusion_pass.op.step import extent_of

_MOVES = RESHAPES | {"Cast", "Concat", "Gather", "Slice", "Split", "Transpose"}


@dataclass(frozen=True)
class InPlace:
    mask: Value
    # For each past and each present: its axis of tokens, and the length that this now stands for.
    lengths: dict[Value, tuple[int, Size]]

    @property
    def note(self) -> str:
        return f'a past and its present may be one buffer; "{self.mask.name}" gives the length'


def cannot(reason: str) -> OptionError:
    return OptionError(f"the cache cannot be kept in place: {reason}")


def in_place(graph: Graph, sites: Sequence[Site]) -> tuple[list[Site], InPlace | None]:
    """The sites, of which each that appends to a cache now takes its length from the mask."""
    cached = [site for site in sites if site.attention.has_cache]
    growing = [site for site in cached if site.attention.extent is None]
    if not cached:
        raise cannot("no fused site joins new keys and values to a past")
    if not growing:
        return list(sites), None  # their source could do it already
    mask = _mask(graph, growing)
    lengths: dict[Value, tuple[int, Size]] = {}
    total = (mask.shape or ())[-1]
    for site in growing:
        axis, new = site.attention.cache.order.index("s"), _new_tokens(site)
        if len(site.caches) != 2 or not sources(new) <= set(graph.inputs) - set(site.caches):
            raise cannot(f"the cache of {site.anchor} is not an input and an output of the model")
        for past, present in site.caches.items():
            if isinstance(graph.shape(past)[axis], int):
                raise cannot(f'"{past.name}" has a fixed length')
            lengths |= {past: (axis, total - new), present: (axis, total)}
    for output in graph.outputs:
        if output not in lengths and _grows_from_an_input(output):
            raise cannot(f'"{output.name}" is a cache that no fused site holds')
    extent = extent_of(total)
    changed = {x.anchor: replace(x, attention=replace(x.attention, extent=extent)) for x in growing}
    return [changed.get(site.anchor, site) for site in sites], InPlace(mask, lengths)


def _grows_from_an_input(output: Value) -> bool:
    """Whether only moves, with a Concat among them, lie between it and an input."""
    stack, seen = [(output, False)], set()
    while stack:
        value, is_joined = item = stack.pop()
        if (node := value.producer) is None:
            if is_joined and value.load is None:
                return True
        elif item not in seen and node.op in _MOVES:
            seen.add(item)
            joins = node.op == "Concat"
            stack += [(x, is_joined or joins) for x in (node.operands if joins else [node[0]])]
    return False


def _new_tokens(site: Site) -> Size:
    return sizes_of(site.anchor.graph.facts, site.attention.value)[2]


def _mask(graph: Graph, sites: Sequence[Site]) -> Value:
    """The one input of [batch, tokens] that the sites' masks read, and that is not just the new."""
    stack = [value for site in sites for x in site.attention.extras for value in x.values()]
    seen: set[Node] = set()
    reached = set()
    while stack:
        reached.add(value := stack.pop())
        if (node := value.producer) and node not in seen and node.op != "Shape":
            seen.add(node)
            stack += node.operands
    new = {_new_tokens(site) for site in sites}
    found = [
        value
        for value in graph.inputs
        if value in reached and len(value.shape or ()) == 2 and graph.shape(value)[1] not in new
    ]
    if len(found) != 1:
        raise cannot("that needs exactly one attention mask of [batch, past + new tokens]")
    return found[0]
