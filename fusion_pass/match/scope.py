"""What the sites of one graph share while they are matched."""

from __future__ import annotations

from fusion_pass.graph.view import HALVES, DType, Graph, Value
from fusion_pass.match.masks.reader import MaskReader
from fusion_pass.match.site import Masks, Site


class Scope:
    def __init__(self, graph: Graph, claimed: set[Value], masks: Masks) -> None:
        self.graph = graph
        self.claimed = claimed  # earlier sites' outputs, behind which nothing may be read
        self._readers = {
            widen: MaskReader(graph, widen=widen, masks=masks) for widen in (False, True)
        }

    def reader(self, dtype: DType) -> MaskReader:
        return self._readers[dtype in HALVES]

    def claim(self, site: Site) -> None:
        self.claimed.update(value for value, _ in site.replacements)
        self.claimed.add(site.last_product.output)
