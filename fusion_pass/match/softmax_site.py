"""Matches one Softmax: runs the three algebras, and joins their results into an `Attention`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import BATCH, QUERY, equals, is_quadratic
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.contraction import Contraction, contraction
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import FLOAT32, HALVES, DType, Graph, Node, Unknown, Value
from fusion_pass.match.layouts.access import Access, agreeing, origins, way_to_write, ways_to_read
from fusion_pass.match.layouts.axes import Axes, Axis, Piece, fit, flatten, is_plain, scatter, span
from fusion_pass.match.layouts.roles import Roles, axes_of, readings
from fusion_pass.match.masks.terms import TermNamer
from fusion_pass.match.scope import Scope
from fusion_pass.match.scores.chain import Step, path_to_product, paths_from_product
from fusion_pass.match.scores.folding import ONE, Scores, fold_scores, times
from fusion_pass.match.scores.probabilities import absorbed_sums, divided, fold_probabilities
from fusion_pass.match.site import Refusal, Site
from fusion_pass.op.attention import MAX_TERMS, Action, Attention, Operand, Term


@dataclass(frozen=True)
class _Core:
    """The nodes from one product to the other."""

    softmax: Node
    first: Node
    before: list[Step]  # up to and including the Softmax
    after: list[Step]  # up to and including the second product

    @property
    def second(self) -> Node:
        return self.after[-1].node

    @property
    def side(self) -> int:
        """Which input of the second product the probabilities are."""
        return self.after[-1].index

    @property
    def value(self) -> Value:
        return self.second[1 - self.side]


class _Merit(NamedTuple):
    """How good one reading of a site is. They compare in this order."""

    sparseness: int  # minus the number of S×S tensors that the op would read
    copies_saved: int
    reshapes_saved: int


class _Accesses(NamedTuple):
    """How the op reaches its three matrices and its output."""

    query: Access
    key: Access
    value: Access
    output: Access


def match_softmax(softmax: Node, scope: Scope) -> Site:
    """The best reading of the nearest product that has one. Otherwise, the first refusal."""
    if reason := softmax.attributes.get("ambiguous"):
        raise Refusal(reason)
    after = path_to_product(softmax)
    failures: list[Exception] = []

    @contextmanager
    def noting_failure() -> Iterator[None]:
        try:
            yield
        except (Refusal, Unknown) as error:
            failures.append(error)

    for first, before in paths_from_product(softmax):
        core, matches = _Core(softmax, first, before, after), []
        with noting_failure():
            for roles in readings(softmax.graph, first, contraction(first), before):
                with noting_failure():
                    matches.append(_match(core, roles, scope))
        if matches:
            return max(matches, key=lambda match: match[0])[1]
    raise failures[0] if failures else Refusal("its axes cannot be split into batch and heads")


def _match(core: _Core, roles: Roles, scope: Scope) -> tuple[_Merit, Site]:
    """The site, with the first product's axes read as `roles` has them."""
    _require_attention(core, roles, scope)
    coarsest, dtype = _types(core, roles)
    scores = _folded(core, roles, scope, coarsest)
    if core.softmax.attributes.get("absorbs"):
        scores = absorbed_sums(scores)
    accesses, replacement = _accesses(core, roles, scope, scores, dtype)
    attention = _described(core, scores, accesses)
    site = Site(
        core.softmax,
        attention,
        result=accesses.output.operand.tensor,
        replacements=((accesses.output.stop.value, replacement),),
        last_product=core.second,
        early_scale=accesses.query.stop.scale * accesses.key.stop.scale,
        notes=scores.notes,
        safe=scores.safe or scores.nan_guard or scores.sinks is not None,
        has_wide_scores=core.first.output.dtype == FLOAT32,
    )
    copies, reshapes = map(sum, zip(*(access.merit for access in accesses), strict=True))
    return _Merit(-sum(map(is_quadratic, attention.extras)), copies, reshapes), site


def _require_attention(core: _Core, roles: Roles, scope: Scope) -> None:
    if {core.first.output, core.second.output} & scope.claimed:
        raise Refusal("one of its products belongs to the attention before it")
    if core.first.attributes.get("normalises"):
        raise Refusal(f"its first product is followed by {core.first}, a normalisation of its own")
    if core.side > 1:
        raise Refusal(f"{core.second} adds the probabilities instead of multiplying by them")
    matrices = core.first[1 - roles.query], core.value
    if all(x.load is not None and len(scope.graph.shape(x)) == 2 for x in matrices):
        raise Refusal("both products are with stored weight matrices, as in a router")


def _types(core: _Core, roles: Roles) -> tuple[DType, DType]:
    """The coarsest type that the scores may be cast to, which is V's, and the type of the op."""
    key, graph = core.first[1 - roles.query], core.softmax.graph
    own = element_type(key.dtype, core.value.dtype)
    fits = key.dtype == own or all(_was(graph, core.first[index], own) for index in (0, 1))
    return own, own if fits else FLOAT32


def _folded(core: _Core, roles: Roles, scope: Scope, coarsest: DType) -> Scores:
    """What everything between the two products does to the scores."""
    first = contraction(core.first)
    axes = tuple(roles.labels[label] for label in first.result)
    scores = Scores(scope.reader(coarsest), axes, coarsest, scale=first.factor)
    if addend := core.first.optional(2):  # Gemm
        beta = recipe.constant(core.first.attributes.get("beta", 1.0), FLOAT32)
        bias = beta if equals(beta, 0) else scores.reader.algebra("Mul", scores.read(addend), beta)
        scores = scores.then(Action.ADD, bias)
    return fold_probabilities(fold_scores(scores, core.before, core.after), core.after[:-1])


def _accesses(
    core: _Core, roles: Roles, scope: Scope, scores: Scores, dtype: DType
) -> tuple[_Accesses, Recipe]:
    """The farthest tensors that the op can use in place, and the recipe for what it replaces."""
    graph, last = scope.graph, core.second
    first, second = contraction(core.first), contraction(last)

    def ways(which: int, names: str) -> list[Access]:
        operand = first.operands[which]
        own = axes_of(graph, operand, first.labels[which], roles.labels)
        return ways_to_read(scope, operand, own, names, dtype, scales=True)

    value_axes, output_axes = _second_axes(graph, last, second, core.side, scores)
    values = ways_to_read(scope, core.value, value_axes, "bhje", dtype, scales=False)
    if scores.division:  # a column of ones gives the sum of the weights
        plain = values[-1].operand.tensor
        ones = recipe.expand(recipe.constant(1, dtype), (*plain.shape[:3], 1))
        wider = recipe.concat([plain, ones], 3)
        values = [replace(values[-1], operand=Operand(wider), sizes=wider.shape)]
    if scores.key_factor is not ONE:
        factor = recipe.transpose(scores.reader.reuse(scores.key_factor), [0, 1, 3, 2])
        scaled = _times(scores, values[-1].operand.tensor, factor)
        values = [replace(values[-1], operand=Operand(scaled), sizes=scaled.shape)]
    key, value = agreeing(ways(1 - roles.query, "bhjd"), values)
    sizes = tuple(span(tuple(p for p in flatten(output_axes) if p.role == role)) for role in "bhie")
    query = _with_heads(ways(roles.query, "bhid"), sizes[1])
    if key.sizes[2] == 1 and value.sizes[2] != 1:
        raise Refusal("it has one key but several values")
    is_plain_product = second.factor == 1 and not last.optional(2) and last.output.dtype == dtype
    is_scaled = scores.row_factor is not ONE or scores.division
    output, replacement = way_to_write(
        graph,
        core.softmax,
        last.output,
        output_axes,
        sizes,
        dtype,
        follow=is_plain_product and not is_scaled,
    )
    if is_scaled:
        scaled = output.operand.tensor
        if scores.division:
            sums = recipe.result(core.softmax, dtype, (*sizes[:3], sizes[3] + 1))
            output = replace(output, operand=Operand(sums))
            scaled = divided(scores.reader.algebra, sums, scores.division)
        if scores.row_factor is not ONE:
            scaled = _times(scores, scaled, scores.row_factor)
        replacement = scatter(
            scaled.remade(scaled.inputs, sizes), "bhie", output_axes, replacement.shape
        )
    if not is_plain_product:
        replacement = _finished(graph, last, second.factor, replacement)
    return _Accesses(query, key, value, output), replacement


def _times(scores: Scores, x: Recipe, factor: Recipe) -> Recipe:
    algebra = scores.reader.algebra
    return recipe.cast(
        algebra.plain("Mul", recipe.cast(x, FLOAT32), factor, dtype=FLOAT32), x.dtype
    )


def _described(core: _Core, scores: Scores, accesses: _Accesses) -> Attention[Recipe]:
    query, key, value, output = accesses
    scale, scales = _scale(scores, query, key, core.first)
    attention = Attention(
        query.operand,
        key.operand,
        value.operand,
        output=output.operand.layout,
        scale=scale,
        scales=scales,
        softcap=scores.softcap,
        terms=_terms(scores, key.sizes[2]),
        sinks=scores.sinks,
        nan_guard=scores.nan_guard,
    )
    own_sizes = [query.sizes, key.sizes[:1], value.sizes[:1]]
    attention = _keeping_sizes(core.softmax.graph, attention, own_sizes, output.sizes)
    if len(attention.terms) > MAX_TERMS:
        raise Refusal(f"it has more than {MAX_TERMS} biases and masks")
    return attention


def _finished(graph: Graph, node: Node, factor: float, x: Recipe) -> Recipe:
    """What the second product does after multiplying: alpha * x + beta * c, in its own type."""

    def apply(op: str, *inputs: Recipe) -> Recipe:
        return recipe.make(op, inputs, dtype, x.shape)

    def scaled(y: Recipe, number: float) -> Recipe:
        return y if number == 1 else apply("Mul", y, recipe.constant(number, dtype))

    dtype = recipe.existing(graph, node.output).dtype
    x = scaled(recipe.cast(x, dtype), factor)
    addend, beta = node.optional(2), node.attributes.get("beta", 1.0)
    return apply("Add", x, scaled(recipe.existing(graph, addend), beta)) if addend and beta else x


def element_type(key: DType | None, value: DType | None) -> DType:
    for dtype in (key, value):
        if dtype != FLOAT32 and dtype not in HALVES:
            raise Refusal(f"its tensors are {dtype}; the op takes float32, float16 and bfloat16")
    assert value is not None
    return value


def _was(graph: Graph, value: Value, dtype: DType) -> bool:
    """Q and K are often widened for the first product alone, which the op does by itself."""
    return any(stop.value.dtype == dtype for stop in origins(graph, value))


def _second_axes(
    graph: Graph, node: Node, second: Contraction, side: int, scores: Scores
) -> tuple[Axes, Axes]:
    """The axes of V and of the output."""
    mine, theirs = second.labels[side], second.labels[1 - side]
    summed, value = second.summed, second.operands[1 - side]
    if not summed or any(label not in mine or label not in theirs for label in summed):
        raise Refusal(f"{node} does not sum over an axis that both operands have")
    if not scores.is_key_axis(*map(mine.index, summed)):
        raise Refusal(f"{node} sums over another axis than the one that is normalised")
    known: dict[str, Axis] = dict(zip(mine, scores.axes, strict=True))
    shape = dict(zip(second.result, graph.shape(node.output), strict=True))
    own = [label for label in second.result if label not in mine]
    if not own:
        raise Refusal(f"{node} multiplies the probabilities by a vector")
    known |= dict.fromkeys(own, ()) | {own[-1]: (Piece("e", shape[own[-1]]),)}
    before = dict(zip(mine, graph.shape(second.operands[side]), strict=True))
    for label, size in shape.items():
        if size != before.get(label, span(known[label])):
            if not is_plain(known[label]) or known[label][0].role not in "bh":
                raise Refusal(f"{node} may broadcast the probabilities along a new axis")
            known[label] = fit(known[label], size)
    return axes_of(graph, value, theirs, known), tuple(known[label] for label in second.result)


def _with_heads(queries: list[Access], heads: Size) -> Access:
    """The op repeats K's and V's heads, but not Q's."""
    if queries[0].sizes[1] == heads:
        return queries[0]
    batch, _, *rest = queries[-1].sizes
    tensor = recipe.expand(queries[-1].operand.tensor, [batch, heads, *rest])
    return replace(queries[-1], operand=Operand(tensor))


def _scale(scores: Scores, q: Access, k: Access, node: Node) -> tuple[float, Recipe | None]:
    """The scales on Q and K come before everything that is done to the scores."""
    graph, algebra = scores.reader.graph, scores.reader.algebra
    bare = replace(scores, softcap=0.0, changes=())
    for value, divides in (*q.stop.factors, *k.stop.factors):
        factor = algebra.cast(recipe.reshape(recipe.existing(graph, value), ()), FLOAT32)
        bare = times(bare, factor, node, divide=divides)
    scale = bare.scale * q.stop.scale * k.stop.scale
    for number in (scale, scores.softcap or 1.0):
        if not np.finfo(FLOAT32).tiny <= abs(number) <= float(np.finfo(FLOAT32).max):
            raise Refusal(f"its scale or cap of {number:g} does not fit a float32")
    return scale, bare.scales


def _terms(scores: Scores, keys: Size) -> tuple[Term[Recipe], ...]:
    namer = TermNamer(scores.reader, scores.size("i"), scores.size("j"), keys)
    terms: list[Term[Recipe]] = []
    for change in scores.changes:
        if change.action is Action.ADD:
            terms += namer.added(change.tensor)
        elif change.action is Action.REPLACE:
            terms += namer.replaced(change.tensor, change.fill)
        else:
            terms.append(Term(action=Action.FLOOR, fill=change.fill))
    return (*terms, *namer.replaced(scores.kept, 0.0, Action.ZERO))


def _keeping_sizes(
    graph: Graph, attention: Attention[Recipe], operands: list[Shape], sizes: Shape
) -> Attention[Recipe]:
    """An Expand that was absorbed may have been what gave the output its batch or its rows. If so,
    a bias of zeros gives them to the op."""
    shapes = operands + [x.shape for x in attention.extras]
    wanted: list[Size] = [1, 1, 1, 1]
    for axis in (BATCH, QUERY):
        given = [shape[axis] for shape in shapes if len(shape) > axis]
        if graph.facts.stretched(given) != graph.facts.stretched([*given, sizes[axis]]):
            wanted[axis] = sizes[axis]
    if wanted == [1, 1, 1, 1]:
        return attention
    zeros = recipe.expand(recipe.constant(0, FLOAT32), wanted)
    return replace(attention, terms=(*attention.terms, Term(bias=zeros)))
