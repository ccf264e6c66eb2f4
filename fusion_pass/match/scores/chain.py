"""Finds the nodes between a Softmax and the matrix product on either side of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusion_pass.graph.idioms.softmax import RENORMALISE
from fusion_pass.graph.kinds import ROUNDING
from fusion_pass.graph.shapes.contraction import PRODUCTS
from fusion_pass.graph.view import Node, Value, is_float
from fusion_pass.match.layouts.axes import RESHAPES
from fusion_pass.match.site import MAX_CHAIN, Refusal, require_private

MAX_SEARCH = 512  # nodes visited while looking for one site's first product
MAX_CANDIDATES = 4

_NOT_ROUNDED = (
    "and the op would not round them; the softmax precision int8 accepts that, if the step is fine"
)
_INTEGER_PRODUCTS = frozenset({"MatMulInteger", "QLinearMatMul"})
PASSING = RESHAPES | {"Cast", "CastLike", "Dropout", "Transpose"}

# For each op that scores may pass through, the inputs at which they may enter.
_SCORE_INPUTS: dict[str, Sequence[int]] = dict.fromkeys(
    PASSING | {"Clip", "Div", "Expand", "Neg", "Tanh"}, (0,)
)
_SCORE_INPUTS_ANY = dict.fromkeys(("Add", "Concat", "Max", "Mul", "Sub", "Sum", "Where"), range(8))


@dataclass(frozen=True)
class Step:
    node: Node
    index: int  # the input that carries the scores or the probabilities

    @property
    def source(self) -> Value:
        return self.node[self.index]

    @property
    def others(self) -> list[Value]:
        return [v for i, v in enumerate(self.node.inputs) if i != self.index and v is not None]


def score_inputs(node: Node) -> list[int]:
    """Those at which scores may enter it."""
    inputs = _SCORE_INPUTS.get(node.op) or _SCORE_INPUTS_ANY.get(node.op, ())
    return [index for index in inputs if node.optional(index)]


def paths_from_product(softmax: Node) -> list[tuple[Node, list[Step]]]:
    """The products that may be QKᵀ, nearest first, each with the steps up to the Softmax."""
    found: list[tuple[Node, list[Step]]] = []
    queue, seen = [[Step(softmax, 0)]], set()
    obstacle: Node | None = None
    for steps in queue:
        node = steps[0].source.producer
        dtype = steps[0].source.dtype
        if node is None or node in seen or (dtype is not None and not is_float(dtype)):
            continue
        seen.add(node)
        if len(steps) > MAX_CHAIN or len(seen) > MAX_SEARCH:
            if found:
                break
            raise Refusal(f"no matrix product lies within {MAX_CHAIN} nodes before it")
        if node.op in PRODUCTS:
            found.append((node, steps))
        elif node.op in ROUNDING | _INTEGER_PRODUCTS:
            obstacle = node
        elif inputs := score_inputs(node):
            queue += [[Step(node, i), *steps] for i in inputs]
        elif node.inputs:
            obstacle = obstacle or node
    if found:
        return found[:MAX_CANDIDATES]
    if obstacle and obstacle.op in ROUNDING | _INTEGER_PRODUCTS:
        raise Refusal(f"its scores are quantised by {obstacle}, {_NOT_ROUNDED}")
    if obstacle:
        raise Refusal(f"its input comes from {obstacle}, not from a matrix product")
    raise Refusal("its input does not come from a matrix product, so it is not attention")


def path_to_product(softmax: Node) -> list[Step]:
    """The steps after the Softmax, the last being the product with V."""
    paths = _paths_on(softmax.output, [], set())
    steps = next((path for path in paths if path[-1].node.op in PRODUCTS), None)
    if steps is None:
        raise Refusal(_why_no_product(softmax))
    for step in steps:
        guards = [node for node in step.source.readers if _guards(node, step.node)]
        require_private(step.source, "probabilities", step.node, *guards)
        if step.source in step.others:
            raise Refusal(f"its probabilities are used twice by {step.node}")
        if step.node.graph is not softmax.graph:
            raise Refusal(f"its probabilities cross into a subgraph at {step.node}")
    return steps


def reaches_product(weights: Value) -> bool:
    return any(path[-1].node.op in PRODUCTS for path in _paths_on(weights, [], set()))


def _paths_on(value: Value, steps: list[Step], seen: set[Node]) -> Iterator[list[Step]]:
    for node in value.readers:
        if node in seen or len(steps) >= MAX_CHAIN or len(seen) >= MAX_SEARCH:
            continue
        seen.add(node)
        path = [*steps, Step(node, node.inputs.index(value))]
        yield path
        passes = node.op in PASSING | {"Div", "Slice", RENORMALISE} and path[-1].index == 0
        if passes or node.op in ("Where", "Mul"):
            yield from _paths_on(node.output, path, seen)


def _guards(node: Node, where: Node) -> bool:
    """Whether `node` is the IsNaN of where(isnan(p), 0, p), and serves nothing else."""
    return node.op == "IsNaN" and node.output.readers == [where] and not node.output.is_output


def _why_no_product(softmax: Node) -> str:
    reached = [path[-1].node for path in _paths_on(softmax.output, [], set())]
    for node in reached:
        if node.op in ROUNDING:
            return f"its probabilities are quantised by {node}, {_NOT_ROUNDED}"
    ends = [node for node in reached if node.op not in PASSING | {"IsNaN", "Mul", "Where"}]
    if ends:
        return f"its probabilities go to {ends[0]}, not to a matrix product"
    return "no matrix product follows it, so it is not attention"
