"""Visits every Softmax and stock attention node of a model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from fusion_pass.errors import FusionPassError, our_bug
from fusion_pass.graph.view import Graph, Node, Unknown, Value
from fusion_pass.match.scope import Scope
from fusion_pass.match.scores.chain import paths_from_product, reaches_product
from fusion_pass.match.site import Masks, Miss, Refusal, Site
from fusion_pass.match.softmax_site import match_softmax
from fusion_pass.match.steps.cache import with_cache
from fusion_pass.match.steps.ranges import with_ranges
from fusion_pass.match.steps.rotary import with_rotation
from fusion_pass.match.stock.nodes import STOCK_OPS, match_stock

Obstacle = Callable[[Site], str | None]  # why a target cannot take a site


def find_sites(
    graph: Graph, obstacle: Obstacle = lambda _: None, masks: Masks = Masks.NAMED
) -> list[Site | Miss]:
    """In the order of the graph."""
    found: list[Site | Miss] = []
    scopes: dict[Graph, Scope] = {}
    claimed: set[Value] = set()
    for node in graph.all_nodes():
        if node.op != "Softmax" and node.op not in STOCK_OPS:
            found += [Miss(node, reason)] if (reason := _why_not_read(node)) else []
            continue
        if node.graph not in scopes:
            scopes[node.graph] = Scope(node.graph, claimed, masks)
        scope = scopes[node.graph]
        try:
            site = (match_softmax if node.op == "Softmax" else match_stock)(node, scope)
            if reason := obstacle(site):
                raise Refusal(reason)
            site = _with_step(site, scope, obstacle)
        except (Refusal, Unknown) as error:
            found.append(Miss(node, str(error) or "its shapes cannot be worked out"))
        except (FusionPassError, MemoryError):
            raise
        except Exception as error:
            found.append(Miss(node, our_bug(error)))
        else:
            scope.claim(site)
            found.append(site)
    return found


def _why_not_read(node: Node) -> str | None:
    """For an op that is some other kind of softmax or attention."""
    name = node.op.rpartition(".")[2]
    if node.op == "Exp" and _lies_between_products(node):
        return "it weighs by an exponential, but is not normalised as a softmax is"
    if "Softmax" not in name and "Attention" not in name and name != "Hardmax":
        return None
    if name.startswith(("QLinear", "QOrdered")):
        return f"it is a {name}, whose probabilities are quantised, and the op would not round them"
    if name in ("Hardmax", "LogSoftmax"):
        return f"it is a {name}, and attention weighs by a plain softmax"
    return f"it is a {node.op}, which this release does not read"


def _lies_between_products(node: Node) -> bool:
    with suppress(Refusal, Unknown):
        return bool(paths_from_product(node)) and reaches_product(node.output)
    return False


def _with_step(site: Site, scope: Scope, obstacle: Obstacle) -> Site:
    """With as much of what comes before the attention as is proved, and as the target takes."""
    for extend in (with_cache, with_rotation, with_ranges):
        with suppress(Unknown):
            extended = extend(site, scope)
            site = site if extended is site or obstacle(extended) else extended
    return site
