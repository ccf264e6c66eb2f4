"""What the op does before it attends, in ordinary ops: rotation, the cache and unpacking."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import BATCH, HEAD, KEY, QUERY, TRUE, Algebra
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts, vanishes_with
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import FLOAT32, INT64
from fusion_pass.op.attention import Action, Attention, Operand, Term
from fusion_pass.op.decomposition import number
from fusion_pass.op.layouts import logical, stored, with_four_axes
from fusion_pass.op.packed import is_present, padded_matrix

_NOWHERE = recipe.size(2**31 - 1)  # an index that makes a Gather fail the run
_ROW, _COLUMN = 2, 3


def unfolded(facts: Facts, op: Attention[Recipe]) -> tuple[Attention[Recipe], list[Recipe]]:
    """An attention with no step, and the presents if there are any. After `repacked`, its output
    is the same."""
    if not op.has_step:
        return op, []
    algebra = Algebra(facts)
    query, key, value = (logical(facts, x) for x in op.matrices)
    if op.last:
        starts, lengths = span_of(algebra, op.last, query.shape[_ROW])
        places = algebra("Add", starts, recipe.positions(QUERY, query.shape[_ROW]))
        op = op.spelled_out(starts, lengths, places)
    terms, presents = op.terms, []
    if op.rotated:
        query, key = (_rotated(algebra, op, x) for x in (query, key))
    if op.past_key and op.past_value:
        past = op.past_key.shape[op.cache.order.index("s")]
        keys, _ = _counts(facts, op.extent.shape if op.extent else None, past, key.shape[_ROW])
        parts = (key, op.past_key, op.key_scales), (value, op.past_value, op.value_scales)
        caches = [(_present(algebra, op, *part), part[2]) for part in parts]
        presents = [stored(x, op.cache) for x, _ in caches]
        key, value = (recipe.cast(_read(algebra, op, *x, keys), query.dtype) for x in caches)
        if op.lengths:
            mask = algebra("Less", recipe.positions(KEY, keys), with_four_axes(op.lengths))
            terms = (*terms, Term(mask=mask, action=Action.REPLACE, fill=-np.inf))
    if op.slots:
        query, key, value = (padded_matrix(x, op.slots) for x in (query, key, value))
        terms = (*terms, Term(mask=is_present(op.slots), action=Action.REPLACE, fill=-np.inf))
    plain = replace(op.without_step(), terms=terms)
    return replace(plain, query=Operand(query), key=Operand(key), value=Operand(value)), presents


def extent_of(keys: Size) -> Recipe:
    """The op's extent. It has no elements, so a GPU has nothing to fill."""
    return recipe.expand(TRUE, [0, keys])


def span_of(algebra: Algebra, last: Recipe, new: Size) -> tuple[Recipe, Recipe]:
    """The starts and the lengths of sequences that end at `last`."""
    last = recipe.reshape(recipe.cast(last, INT64), (last.shape[-1], 1, 1, 1))
    # A negative number stays one, so that it is rejected.
    is_negative = algebra("Less", last, recipe.size(0))
    lengths = algebra("Where", is_negative, last, algebra("Add", last, recipe.size(1)))
    rows = recipe.size(new)
    real = algebra("Where", algebra("Less", lengths, rows), lengths, rows)
    return algebra("Sub", lengths, real), lengths


def output_shapes(facts: Facts, op: Attention[Shape]) -> list[Shape]:
    """The stored shapes of the output and of any presents, given the shape of each input."""
    query, key, value = _sizes(facts, op)
    extras = [(1, 1, 1, 1, *shape)[-4:] for shape in op.extras if op.slots is None]
    batch = facts.stretched(sizes[BATCH] for sizes in (query, key, value, *extras))
    rows = facts.stretched(sizes[QUERY] for sizes in (query, *extras))
    shapes = [op.output.stored([batch, query[HEAD], rows, value[3]])]
    for past, (batch, heads, new, width) in ((op.past_key, key), (op.past_value, value)):
        if past is not None:
            _, rows = _counts(facts, op.extent, past[op.cache.order.index("s")], new)
            shapes.append(op.cache.stored([batch, heads, rows, width]))
    return list(map(tuple, shapes))


def _sizes(facts: Facts, op: Attention[Shape]) -> list[list[Size]]:
    """Those of Q, K and V, once the rotary tables have stretched the first two."""
    divide = partial(facts.quotient, exact=True)
    sizes = [x.layout.logical(x.tensor, divide) for x in op.matrices]
    tables = [op.cos, op.sin] if op.positions is None else [op.positions]
    tables = [] if op.last is not None else tables
    for own, table, axis in product(sizes[:2], filter(None, tables), (BATCH, _ROW)):
        own[axis] = facts.stretched([own[axis], (1, 1, 1, *table)[-4:][axis]])
    for own, past in zip(sizes[1:], (op.past_key, op.past_value), strict=True):
        if past is not None and not vanishes_with(sizes[0][_ROW], own[_ROW]):
            own[BATCH] = _joint_batch(facts, op.cache.logical(past, divide), own)
    return sizes


def _joint_batch(facts: Facts, past: Sequence[Size], new: Sequence[Size]) -> Size:
    """The new rows', or the past's if only that has rows."""
    is_only_past = facts.minimum(past[_ROW], 1) * (1 - facts.minimum(new[_ROW], 1))
    return new[BATCH] + is_only_past * (past[BATCH] - new[BATCH])


def _counts(facts: Facts, extent: Shape | None, past: Size, new: Size) -> tuple[Size, Size]:
    """How many keys are attended to, and how many rows the present has."""
    if extent is None:
        return past + new, past + new
    keys = (1, *extent)[-1]
    return keys, facts.maximum(past, keys)


def _rotated(algebra: Algebra, op: Attention[Recipe], x: Recipe) -> Recipe:
    """x * cos + partner * sin, where a pair (a, b) has the partners (-b, a)."""
    assert op.cos and op.sin
    facts, count = algebra.facts, op.rotated
    tables = [
        _rows_of_tokens(algebra, algebra.cast(t, FLOAT32), op.positions) for t in (op.cos, op.sin)
    ]
    if op.starts:  # there may be no new keys
        own = (facts.minimum(t.shape[_ROW], t.shape[_ROW] * x.shape[_ROW]) for t in tables)
        tables = [recipe.narrow(t, _ROW, 0, rows) for t, rows in zip(tables, own, strict=True)]
    outer = (facts.stretched(t.shape[axis] for t in (x, *tables)) for axis in range(3))
    shape, wide = (*outer, count), algebra.cast(x, FLOAT32)
    part = recipe.narrow(wide, _COLUMN, 0, count)

    def in_pairs(y: Recipe) -> Recipe:
        """With an axis whose two halves are the members of the pairs."""
        pairs = count // 2, 2 if y.shape[_COLUMN] == count else 1
        return recipe.reshape(y, y.shape[:_COLUMN] + pairs) if op.interleaved else y

    def joined(first: Recipe, second: Recipe) -> Recipe:
        both = recipe.concat([first, second], len(first.shape) - 1)
        return recipe.reshape(both, (*both.shape[:_COLUMN], count))

    def times(y: Recipe, table: Recipe) -> Recipe:
        if table.shape[_COLUMN] != count:
            table = joined(in_pairs(table), in_pairs(table))
        return algebra.plain("Mul", y, table, dtype=FLOAT32)

    axis, half = (4, 1) if op.interleaved else (_COLUMN, count // 2)
    low, high = (recipe.narrow(in_pairs(part), axis, start, half) for start in (0, half))
    partner = joined(recipe.make("Neg", [high], FLOAT32, high.shape), low)
    result = recipe.make("Add", [*map(times, (part, partner), tables)], FLOAT32, shape)
    if x.shape[_COLUMN] != count:
        rest = recipe.narrow(wide, _COLUMN, count, x.shape[_COLUMN] - count)
        rest = recipe.expand(rest, (*shape[:_COLUMN], rest.shape[_COLUMN]))
        result = recipe.concat([result, rest], _COLUMN)
    return recipe.cast(result, x.dtype)


def _rows_of_tokens(algebra: Algebra, table: Recipe, positions: Recipe | None) -> Recipe:
    if positions is None:
        return with_four_axes(table)
    positions = algebra("Where", algebra("Less", positions, recipe.size(0)), _NOWHERE, positions)
    return _gathered(recipe.reshape(table, with_four_axes(table).shape[_ROW:]), positions)


def _gathered(rows: Recipe, indices: Recipe) -> Recipe:
    """From a matrix, by indices of [batch, heads, rows, 1]."""
    indices = recipe.reshape(indices, (1, 1, 1, 1, *indices.shape)[-4:-1])
    return recipe.gather(rows, indices, 0)


def _present(
    algebra: Algebra, op: Attention[Recipe], new: Recipe, past: Recipe, scales: Recipe | None
) -> Recipe:
    """As [batch, heads, rows, features], in the past's type."""
    if scales:
        new = recipe.make("Div", [recipe.cast(new, FLOAT32), scales], FLOAT32, new.shape)
        new = algebra("Min", algebra("Max", new, number(-128)), number(127))
        new = algebra.plain("Round", new, dtype=FLOAT32)
    new, past = recipe.cast(new, past.dtype), logical(algebra.facts, Operand(past, op.cache))
    batch, (_, heads, fresh, width) = _joint_batch(algebra.facts, past.shape, new.shape), new.shape
    count = past.shape[_ROW] + fresh

    def joined(parts: list[Recipe], rows: Size) -> Recipe:
        return recipe.make("Concat", parts, past.dtype, (batch, heads, rows, width), axis=_ROW)

    if not (op.extent or op.starts or op.clears):
        return joined([past, new], count)
    zeros = recipe.expand(recipe.constant(0, past.dtype), (batch, heads, 1, width))
    pool = recipe.reshape(
        joined([past, new, zeros], count + 1), (batch * heads * (count + 1), width)
    )
    head = algebra("Mul", recipe.positions(BATCH, batch), recipe.size(heads))
    head = algebra("Add", head, recipe.positions(HEAD, heads))
    first = algebra("Mul", head, recipe.size(count + 1))
    source, is_valid = _sources(algebra, op, past.shape[_ROW], fresh)
    indices = algebra("Where", is_valid, algebra("Add", first, source), _NOWHERE)
    return _gathered(pool, recipe.expand(indices, (batch, heads, source.shape[_ROW], 1)))


def _sources(
    algebra: Algebra, op: Attention[Recipe], past: Size, new: Size
) -> tuple[Recipe, Recipe]:
    """Which of the past rows, the new rows and a row of zeros each row of the present is. Also,
    whether each sequence's start and length are in range."""
    keys, rows = _counts(algebra.facts, op.extent.shape if op.extent else None, past, new)
    row = recipe.positions(QUERY, rows)
    start = with_four_axes(op.starts) if op.starts else recipe.size(keys - new)
    length = with_four_axes(op.lengths) if op.lengths else recipe.size(keys)
    is_early = algebra("Less", row, start)
    is_kept = algebra("Less", row, recipe.size(past))
    if op.clears:
        is_kept = algebra("And", is_kept, algebra("Or", is_early, algebra("Less", row, length)))
    token = algebra("Sub", row, start)
    is_new = algebra("And", algebra("Not", is_early), algebra("Less", token, recipe.size(new)))
    old = algebra("Where", is_kept, row, recipe.size(past + new))
    source = algebra("Where", is_new, algebra("Add", token, recipe.size(past)), old)
    bounds = [(recipe.size(-1), x) for x in (start, length)]
    bounds += [
        (x, recipe.size(n + 1)) for x, n in ((start, past), (start, rows - new), (length, keys))
    ]
    return source, reduce(partial(algebra, "And"), (algebra("Less", *pair) for pair in bounds))


def _read(
    algebra: Algebra, op: Attention[Recipe], present: Recipe, scales: Recipe | None, keys: Size
) -> Recipe:
    """The rows that are attended to. Those after a sequence's length may hold anything."""
    x = recipe.narrow(present, _ROW, 0, keys) if op.extent else present
    if scales:
        x = recipe.make("Mul", [recipe.cast(x, FLOAT32), scales], FLOAT32, x.shape)
    if op.lengths:
        is_real = algebra("Less", recipe.positions(QUERY, keys), with_four_axes(op.lengths))
        x = recipe.make("Where", [is_real, recipe.cast(x, FLOAT32), number(0)], FLOAT32, x.shape)
    return x
