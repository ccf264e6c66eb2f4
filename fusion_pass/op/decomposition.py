"""The op in ordinary ops, as recipes.

The ONNX function body, the graph that OpenVINO runs without our kernel, and the stock targets'
masks are all written from here. Everything is computed in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import (
    BATCH,
    FALSE,
    HEAD,
    KEY,
    QUERY,
    TRUE,
    Algebra,
    varies,
)
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Size, product
from fusion_pass.graph.view import BOOL, FLOAT32
from fusion_pass.op.attention import Action, Attention, Term
from fusion_pass.op.features import TERMS, require, term_features
from fusion_pass.op.layouts import logical, stored, with_four_axes

ACCEPTS = TERMS
LOWEST = float(np.finfo(FLOAT32).min)


def number(value: float) -> Recipe:
    return recipe.constant(value, FLOAT32)


def decomposed(
    facts: Facts, attention: Attention[Recipe], *, guards: bool = True, scale: Recipe | None = None
) -> Recipe:
    """The output of an op with no step, in its layout. Without `guards` a row of -inf gives NaN.

    `scale` takes the place of the op's own.
    """
    require(attention, ACCEPTS, "the op's definition")
    algebra = Algebra(facts)
    query, key, value = (algebra.cast(logical(facts, x), FLOAT32) for x in attention.matrices)
    attention = attention.map(with_four_axes)
    rows = facts.stretched(x.shape[QUERY] for x in (query, *attention.extras) if x.shape)
    keys = key.shape[2]

    terms, dead = attention.terms, FALSE
    if guards and not attention.nan_guard and lower_bound(terms) < LOWEST:
        terms, dead = _guarded(algebra, attention, rows, keys)

    key = recipe.transpose(key, [0, 1, 3, 2])
    scores = _grouped_product(algebra, query, key, scale or number(attention.scale))
    if attention.scales is not None:
        scores = algebra("Mul", scores, algebra.cast(attention.scales, FLOAT32))
    if attention.softcap:
        cap = number(attention.softcap)
        scores = algebra.plain("Tanh", algebra("Div", scores, cap), dtype=FLOAT32)
        scores = algebra("Mul", scores, cap)
    scores = with_terms(algebra, scores, terms, rows, keys)
    scores = with_sinks(algebra, scores, attention.sinks, keys)
    weights = recipe.make("Softmax", [scores], FLOAT32, scores.shape, axis=KEY)
    if attention.nan_guard:
        weights = algebra("Where", algebra.plain("IsNaN", weights, dtype=BOOL), number(0), weights)
    if attention.sinks is not None:
        weights = recipe.narrow(weights, KEY, 0, keys)
    for term in (term for term in attention.terms if term.action is Action.ZERO):
        kept, _ = _keep_and_gain(algebra, term, rows, keys)
        # With a Where, OpenVINO's CPU plugin fails to compile it.
        weights = algebra("Mul", weights, algebra.cast(kept, FLOAT32))

    output = _grouped_product(algebra, weights, value, number(1))
    if terms is attention.terms:
        return stored(algebra("Where", dead, number(0), output), attention.output)
    factor, layout = algebra.cast(algebra("Not", dead), FLOAT32), attention.output
    if varies(factor, HEAD) or not factor.shape:
        return stored(algebra("Mul", output, factor), layout)
    # After the heads are merged, so that a later fusion of these ops takes that in too.
    factor = stored(factor, replace(layout, merged_heads=min(layout.merged_heads, 1)))
    return algebra("Mul", stored(output, layout), factor)


def _guarded(
    algebra: Algebra, op: Attention[Recipe], queries: Size, keys: Size
) -> tuple[tuple[Term[Recipe], ...], Recipe]:
    """The terms to apply, and the rows that are all -inf, whose output is to be 0.

    New terms leave those rows finite, so that a Mul can clear them. A Where takes far longer.
    """
    mask = with_terms(algebra, number(0), op.terms, queries, keys)
    dead = dead_rows(algebra, mask)
    if op.sinks is not None:  # not as a column: the CPU plugin drops a Where's Expand
        sinks = algebra.cast(op.sinks, FLOAT32)
        return op.terms, algebra("And", dead, algebra("Less", sinks, number(LOWEST)))
    if len(op.terms) > 1 or term_features(op.terms[0]) - {"add", "bias", "mask", "fill"}:
        return op.terms, dead
    return (Term(bias=algebra("Where", dead, number(0), mask)),), dead


def with_terms(
    algebra: Algebra, scores: Recipe, terms: Sequence[Term[Recipe]], queries: Size, keys: Size
) -> Recipe:
    """The scores after each term in turn. From scores of 0, that is the one mask to add."""
    for term in (term for term in terms if term.action is not Action.ZERO):
        fill = number(term.fill)
        if term.action is Action.FLOOR:
            scores = algebra("Max", scores, fill)
            continue
        keep, gain = _keep_and_gain(algebra, term, queries, keys)
        if term.action is Action.ADD:
            scores = algebra("Add", scores, algebra("Where", keep, gain, fill))
        else:
            scores = algebra("Where", keep, algebra("Add", scores, gain), fill)
    return scores


def with_sinks(algebra: Algebra, scores: Recipe, sinks: Recipe | None, keys: Size) -> Recipe:
    """With each row's sink as one more column."""
    if sinks is None:
        return scores
    sinks = algebra.cast(sinks, FLOAT32)
    rows = algebra.plain("Add", scores, sinks, dtype=FLOAT32).shape[:KEY] or (1, 1, 1)
    parts = recipe.expand(scores, (*rows, keys)), recipe.expand(sinks, (*rows, 1))
    return recipe.concat(parts, KEY)


def dead_rows(algebra: Algebra, mask: Recipe) -> Recipe:
    """Whether all of a row is -inf. Some runtimes' ReduceMax never gives less than LOWEST."""
    hidden = algebra("Less", mask, number(LOWEST))
    if hidden is FALSE:
        return FALSE
    alive = recipe.row_maximum(algebra.cast(algebra("Not", hidden), FLOAT32))
    return algebra("Less", alive, number(1))


def lower_bound(terms: Sequence[Term[Recipe]]) -> float:
    """The least that the terms can make of a score of 0. Below LOWEST, that is -inf."""
    least = 0.0
    for term in (term for term in terms if term.action is not Action.ZERO):
        if term.action is Action.FLOOR:
            least = max(least, term.fill)
        elif term.bias or term.slopes or term.gains:
            least = -np.inf
        else:
            least = min(least, term.fill if term.action is Action.REPLACE else least + term.fill)
    return least


def without_indexing(
    algebra: Algebra, term: Term[Recipe], queries: Size, keys: Size
) -> Term[Recipe]:
    """With its labels and its table as a mask and a bias, which may be Sq × Sk."""
    if not term.is_indexed:
        return term
    keep = term.mask or TRUE
    for low, high in ((term.least, term.labels), (term.labels, term.most)):
        if low and high:
            keep = algebra("And", keep, algebra("Not", algebra("Less", high, low)))
    bias = term.bias
    if term.table:
        early, late = _outside(algebra, term, queries, keys) if term.regions else (TRUE, FALSE)
        region = algebra("Where", late, recipe.size(2), recipe.size(1))
        found = _looked_up(algebra, term, algebra("Where", early, recipe.size(0), region), keys)
        if term.keeps:
            keep = algebra("And", keep, found)
        else:
            bias = algebra("Add", *(algebra.cast(x, FLOAT32) for x in (bias or number(0), found)))
    left, right = (None, None) if term.regions else (term.left, term.right)
    plain = Term(bias, None if keep is TRUE else keep, term.slopes, term.offset, left, right)
    return replace(
        plain, from_end=term.from_end, absolute=term.absolute, action=term.action, fill=term.fill
    )


def _looked_up(algebra: Algebra, term: Term[Recipe], region: Recipe, keys: Size) -> Recipe:
    assert term.table and term.row_index
    batch, heads, regions, length = term.table.shape
    index = algebra("Add", term.row_index, algebra("Mul", region, recipe.size(length)))
    index = algebra("Add", index, term.key_index or recipe.positions(KEY, keys))
    if index.shape and not (varies(index, BATCH) or varies(index, HEAD)):
        rows = recipe.reshape(term.table, (batch, heads, regions * length))
        return recipe.gather(rows, recipe.reshape(index, index.shape[QUERY:]), 2)
    head = algebra("Mul", recipe.positions(BATCH, batch), recipe.size(heads))
    head = algebra("Add", head, recipe.positions(HEAD, heads))
    index = algebra("Add", algebra("Mul", head, recipe.size(regions * length)), index)
    return recipe.gather(recipe.reshape(term.table, [product(term.table.shape)]), index, 0)


def _diagonal(algebra: Algebra, term: Term[Recipe], queries: Size, keys: Size) -> Recipe:
    lead = recipe.size(keys - queries if term.from_end else 0)
    diagonal = algebra("Add", recipe.positions(QUERY, queries), lead)
    return algebra("Add", diagonal, term.offset or recipe.size(0))


def _outside(
    algebra: Algebra, term: Term[Recipe], queries: Size, keys: Size
) -> tuple[Recipe, Recipe]:
    """Whether a key lies before the band, and whether after it."""
    key, diagonal = recipe.positions(KEY, keys), _diagonal(algebra, term, queries, keys)
    early = late = FALSE
    if term.left is not None:
        before = algebra("Sub", diagonal, recipe.size(term.left + 1))
        early = algebra("Not", algebra("Less", before, key))
    if term.right is not None:
        after = algebra("Add", diagonal, recipe.size(term.right + 1))
        late = algebra("Not", algebra("Less", key, after))
    return early, late


def _keep_and_gain(
    algebra: Algebra, term: Term[Recipe], queries: Size, keys: Size
) -> tuple[Recipe, Recipe]:
    """Which keys a term keeps, and what it adds to their scores."""
    term = without_indexing(algebra, term, queries, keys)
    keep = term.mask or TRUE
    for outside in _outside(algebra, term, queries, keys):
        keep = algebra("And", keep, algebra("Not", outside))
    gain = algebra.cast(term.bias, FLOAT32) if term.bias else number(0)
    if term.slopes:
        key, diagonal = recipe.positions(KEY, keys), _diagonal(algebra, term, queries, keys)
        distance = algebra.cast(algebra("Sub", key, diagonal), FLOAT32)
        distance = algebra("Abs", distance) if term.absolute else distance
        gain = algebra("Add", gain, algebra("Mul", algebra.cast(term.slopes, FLOAT32), distance))
    return keep, gain


def _grouped_product(algebra: Algebra, x: Recipe, y: Recipe, factor: Recipe) -> Recipe:
    """factor * x @ y, where several heads of x may share one of y. Those become more rows of one
    head. The factor comes just before the product, where a runtime can join the two."""
    facts = algebra.facts
    (batch, heads, rows, inner), (_, shared, _, columns) = x.shape, y.shape
    # If Q's one head was expanded, OpenVINO's CPU plugin reports the size from before that.
    heads = heads if isinstance(heads, int) else facts.maximum(heads, shared)
    shape = (facts.stretched([batch, y.shape[BATCH]]), heads, rows, columns)
    if shared in (1, heads):
        return recipe.make("MatMul", [algebra("Mul", x, factor), y], FLOAT32, shape)
    rows = rows * facts.quotient(heads, shared, exact=True)
    folded = algebra("Mul", recipe.reshape(x, (batch, shared, rows, inner)), factor)
    product = recipe.make("MatMul", [folded, y], FLOAT32, (shape[BATCH], shared, rows, columns))
    return recipe.reshape(product, shape)
