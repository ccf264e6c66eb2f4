"""Finds the nodes that need not compute the padded tokens.

The tokens' axes are followed from the attentions through every op that treats each token by itself.
Then, from the last node to the first, one stays in only if nothing reads its padded tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.inference import UNDECIDED
from fusion_pass.graph.shapes.sizes import product, sources
from fusion_pass.graph.view import Graph, Node, Unknown, Value, is_float
from fusion_pass.passes.packing.batch import Batch
from fusion_pass.passes.packing.links import DYNAMIC_RANGE, LINKS
from fusion_pass.passes.packing.padding import data_read_by
from fusion_pass.passes.packing.readers import READERS, Reading
from fusion_pass.passes.packing.tokens import Placement, Tokens, place

_LOOKUPS = ("Gather", "DequantizeLinear")  # which cost no more than packing their result would


@dataclass
class Region:
    nodes: dict[Node, Placement] = field(default_factory=dict)
    # Each input of another node that reads some of their tokens, and which those are.
    readers: dict[tuple[Node, int], Recipe] = field(default_factory=dict)
    left_out: dict[Node, str] = field(default_factory=dict)  # why


def find_region(
    graph: Graph,
    batch: Batch,
    sites: Mapping[Node, Placement],
    refused: Mapping[Node, str],
    *,
    unspecified: bool,
) -> Region:
    """`refused` has the reasons for other attentions. With `unspecified`, so are padded outputs."""
    search = _Search(graph, batch, sites, {**refused}, unspecified)
    for node in reversed(graph.nodes):
        if node in search.placed:
            search.decide(node)
    return search.joined_to_sites()


class _Search:
    def __init__(
        self,
        graph: Graph,
        batch: Batch,
        sites: Mapping[Node, Placement],
        left_out: dict[Node, str],
        unspecified: bool,
    ) -> None:
        self._graph, self._batch, self._unspecified = graph, batch, unspecified
        self._region, self.placed = Region(left_out=left_out), {**sites}
        self._sites = sites
        self._late: set[Value] = set()
        self._given = {*graph.inputs}  # and what their data reaches
        for node in graph.all_nodes():
            if node in sites or node.subgraphs or not self._late.isdisjoint(data_read_by(node)):
                self._late.update(node.outputs)
            if not self._given.isdisjoint(data_read_by(node)):
                self._given.update(node.outputs)
        self._spread()
        for site in sites:
            if self._origins(site, 0).isdisjoint(self._origins(site, 2)):
                left_out[site] = f"{site} is not proved to have one set of tokens in Q and V"

    def _spread(self) -> None:
        queue = list(self.placed)
        for node in queue:
            for other, value, tokens in self._neighbours(node):
                if other not in self.placed and other.graph is self._graph:
                    with suppress(*UNDECIDED):
                        self.placed[other] = place(other, value, tokens)
                        queue.append(other)

    def _neighbours(self, node: Node) -> Iterator[tuple[Node, Value, Tokens]]:
        for index, tokens in self.placed[node].inputs.items():
            value = node[index]
            # Token ids and masks are the cheapest tensors to pack, so the region starts there.
            is_wide = is_float(value.dtype) or product(tokens.others(self._graph.shape(value))) != 1
            is_looked_up = value.producer and value.producer.op in _LOOKUPS and tokens.length != 1
            if value.producer and is_wide and (self._varies(tokens) or is_looked_up):
                yield value.producer, value, tokens
        for value, tokens in self.placed[node].outputs.items():
            yield from ((reader, value, tokens) for reader in value.readers)

    def _varies(self, tokens: Tokens) -> bool:
        return tokens.length != 1 and (tokens.batch != 1 or self._batch.size == 1)

    def _origins(self, site: Node, index: int) -> set[Value]:
        """The tensors from which an input is computed token by token."""
        found, stack = set(), [site[index]]
        while stack:
            if (value := stack.pop()) in found or value not in self._given:
                continue
            found.add(value)
            if (node := value.producer) in self.placed and node and node not in self._sites:
                stack += [node[i] for i, x in self.placed[node].inputs.items() if self._varies(x)]
        return found

    def decide(self, node: Node) -> None:
        """Once all later nodes are decided."""
        region = self._region
        if node in region.left_out:
            return
        readers: dict[tuple[Node, int], Recipe] = {}
        try:
            if node.op in DYNAMIC_RANGE and not self._unspecified:
                raise Unknown(f"{node} takes its range from the padding too")
            for value, tokens in self.placed[node].outputs.items():
                readers |= self._readers_of(value, tokens)
        except Unknown as reason:
            region.left_out[node] = str(reason)
        else:
            region.nodes[node] = self.placed[node]
            region.readers |= readers

    def _readers_of(self, value: Value, tokens: Tokens) -> dict[tuple[Node, int], Recipe]:
        """Those outside the region. Raises Unknown if something may read every token."""
        found, graph = {}, self._graph
        for node in dict.fromkeys(value.consumers):
            if node.graph is not graph:
                raise Unknown(f"{node} reads the tokens from inside a subgraph")
            if node.op == "Shape":
                if any(x.producer in self.placed for n in graph.shape(value) for x in sources(n)):
                    raise Unknown(f'the shape of "{value.name}" cannot be worked out without it')
                continue
            inside = self._region.nodes.get(node)
            for index in (i for i, x in enumerate(node.inputs) if x is value):
                if node.op == "CastLike" and index:
                    continue
                if not inside or inside.inputs.get(index) != tokens:
                    found[node, index] = self._tokens_read(node, index, tokens)
        if value.is_output and not (self._unspecified and value in graph.outputs):
            raise Unknown(f'the output "{value.name}" has values at the padded positions')
        if value.is_output and not self._batch.is_whole(tokens):
            raise Unknown(f'the output "{value.name}" may have other sizes than the attention')
        return found

    def _tokens_read(self, node: Node, index: int, tokens: Tokens) -> Recipe:
        if node.op in READERS and node not in self._region.nodes and self._batch.is_whole(tokens):
            with suppress(*UNDECIDED):
                return READERS[node.op](Reading(node, index, tokens, self._batch, self._late))
        if node in self._region.left_out:
            raise Unknown(self._region.left_out[node])
        if node.op in LINKS or node.op in READERS:
            raise Unknown(f"{node} mixes the tokens")
        raise Unknown(f"{node} is not proved to treat each token by itself")

    def joined_to_sites(self) -> Region:
        """Without the parts that hold no attention, which would hardly repay their packing."""
        region = self._region
        queue = [site for site in self._sites if site in region.nodes]
        joined = set(queue)
        for node in queue:
            own = region.nodes[node]
            near = [node[i].producer for i in own.inputs]
            near += [reader for value in own.outputs for reader in value.readers]
            for other in near:
                if other and other in region.nodes and other not in joined:
                    joined.add(other)
                    queue.append(other)
        nodes = {node: region.nodes[node] for node in self._graph.nodes if node in joined}
        readers = {k: x for k, x in region.readers.items() if k[0][k[1]].producer in joined}
        return Region(nodes, readers, region.left_out)
