"""What an `Attention` means, in float64 NumPy. Every kernel is tested against this."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_pass.op.attention import Action, Attention, Layout, Operand, Term
from fusion_pass.op.features import STEP, TERMS, require

Array = NDArray[Any]


def attend(attention: Attention[Array]) -> Array:
    """The output, in its stored layout."""
    require(attention, TERMS | STEP | {"float64"}, "the reference")
    slots = attention.slots
    attention, _ = after_step(attention)
    with np.errstate(all="ignore"):
        weights = _softmax(scores(attention), attention)
        for term in (term for term in attention.terms if term.action is Action.ZERO):
            weights = np.where(_keep_and_gain(term, weights.shape)[0], weights, 0)
        output = weights @ _per_query_head(attention.value, weights.shape[1])
    if slots is not None:
        output = output.swapaxes(1, 2)[slots[:, 0, 0] >= 0].swapaxes(0, 1)[None]
    return stored(output, attention.output)


def after_step(op: Attention[Array]) -> tuple[Attention[Array], list[Array]]:
    """The attention that is left after the rotation, the cache and the unpacking; any presents."""
    if not op.has_step:
        return op, []
    query, key, value = map(logical, op.matrices)
    op = without_last(op, query.shape[2])
    terms, presents = op.terms, []
    if op.rotated:
        query, key = _rotated(op, query), _rotated(op, key)
    if op.past_key is not None and op.past_value is not None:
        key, present_key, real = _cached(op, key, op.past_key, op.key_scales)
        value, present_value, _ = _cached(op, value, op.past_value, op.value_scales)
        terms = (*terms, Term(mask=real, action=Action.REPLACE, fill=-np.inf))
        presents = [present_key, present_value]
    if op.slots is not None:
        query, key, value = (_unpacked(x, op.slots) for x in (query, key, value))
        terms = (*terms, Term(mask=op.slots >= 0, action=Action.REPLACE, fill=-np.inf))
    plain = replace(op.without_step(), terms=terms)
    return replace(plain, query=Operand(query), key=Operand(key), value=Operand(value)), presents


def without_last(op: Attention[Array], new: int) -> Attention[Array]:
    """With the counts that `last` stands for, given so many new tokens."""
    if op.last is None:
        return op
    lengths = op.last.astype(np.int64).reshape(-1, 1, 1, 1) + 1
    starts = np.maximum(lengths - new, 0)
    return op.spelled_out(starts, lengths, starts + np.arange(new)[:, None])


def _rotated(op: Attention[Array], x: Array) -> Array:
    assert op.cos is not None and op.sin is not None
    pair = np.arange(op.rotated // 2)
    first, second = (2 * pair, 2 * pair + 1) if op.interleaved else (pair, pair + len(pair))
    cos, sin = (table.astype(np.float64) for table in (op.cos, op.sin))
    if op.positions is not None:
        cos, sin = (t.reshape(t.shape[-2:])[op.positions[..., 0]] for t in (cos, sin))
    one, other = (first, second) if cos.shape[-1] == op.rotated else (pair, pair)
    if not x.size:
        return x
    x = x * np.ones((*np.broadcast_shapes(cos.shape, sin.shape)[:-1], 1))  # they may stretch it
    result = x.copy()
    result[..., first] = x[..., first] * cos[..., one] - x[..., second] * sin[..., one]
    result[..., second] = x[..., second] * cos[..., other] + x[..., first] * sin[..., other]
    return result


def _unpacked(x: Array, slots: Array) -> Array:
    with_zeros = np.pad(x[0], [(0, 0), (0, 1), (0, 0)])
    return with_zeros[:, slots[:, 0, 0]].swapaxes(0, 1)


def _cached(
    op: Attention[Array], new: Array, past: Array, scales: Array | None
) -> tuple[Array, Array, Array]:
    """The rows that are attended to, the stored present, and a mask of each sequence's own keys."""
    old, (batch, heads, count, width) = logical(Operand(past, op.cache)), new.shape
    keys = old.shape[2] + count if op.extent is None else op.extent.shape[-1]
    starts, lengths = (
        np.broadcast_to(otherwise if given is None else given.ravel(), batch)
        for given, otherwise in ((op.starts, keys - count), (op.lengths, keys))
    )
    present = np.zeros((batch, heads, max(keys, old.shape[2]), width))
    for b, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if kept := min(old.shape[2], max(start, length)) if op.clears else old.shape[2]:
            present[b, :, :kept] = old[b, :, :kept]
        rows = new if scales is None else np.round(new / scales).clip(-128, 127)
        present[b, :, start : start + count] = rows[b].astype(past.dtype)
    real = np.arange(keys) < lengths.reshape(-1, 1, 1, 1)
    read = np.where(real.swapaxes(2, 3), present[:, :, :keys], 0) * (
        1 if scales is None else scales
    )
    return read, stored(present, op.cache).astype(past.dtype), real


def scores(attention: Attention[Array]) -> Array:
    """The softmax's input, as [batch, heads, queries, keys]."""
    query = logical(attention.query)
    key = _per_query_head(attention.key, query.shape[1])
    result: Array = attention.scale * query @ key.swapaxes(2, 3)
    if attention.scales is not None:
        result = result * attention.scales
    if attention.softcap:
        result = attention.softcap * np.tanh(result / attention.softcap)
    extras = (tensor.shape for tensor in attention.extras)
    result = np.broadcast_to(result, np.broadcast_shapes(result.shape, *extras))
    for term in attention.terms:
        result = _apply(term, result)
    return result


def logical(operand: Operand[Array]) -> Array:
    """An operand as float64 [batch, heads, sequence, features]."""
    array, layout = operand.tensor.astype(np.float64), operand.layout
    if heads := layout.merged_heads:
        array = array.reshape(*array.shape[:2], heads, array.shape[2] // heads)
    if layout.heads:
        array = array[:, :, layout.first_head :][:, :, : layout.heads]
    return array.transpose([layout.order.index(axis) for axis in "bhsd"])


def stored(array: Array, layout: Layout) -> Array:
    """The inverse of `logical`."""
    array = array.transpose(["bhsd".index(axis) for axis in layout.order])
    if layout.merged_heads:
        array = array.reshape(*array.shape[:2], array.shape[2] * array.shape[3])
    return np.ascontiguousarray(array)


def _per_query_head(operand: Operand[Array], heads: int) -> Array:
    array = logical(operand)
    return np.repeat(array, heads // array.shape[1], axis=1)


def _apply(term: Term[Array], before: Array) -> Array:
    if term.action is Action.FLOOR:
        return np.asarray(np.maximum(before, np.float32(term.fill)))
    if term.action is Action.ZERO:
        return before
    (keep, gain), fill = _keep_and_gain(term, before.shape), np.float32(term.fill)
    after = np.where(keep, before + gain, fill if term.action is Action.REPLACE else before + fill)
    # Terms are evaluated in fp32: a huge fill absorbs the score, and two of them add up to -inf.
    return after.astype(np.float32).astype(np.float64)


def _keep_and_gain(term: Term[Array], shape: tuple[int, ...]) -> tuple[Array, Array]:
    batch, heads, queries, keys = shape
    diagonal = np.arange(queries)[:, None] + (keys - queries) * term.from_end
    distance = np.arange(keys) - diagonal - (0 if term.offset is None else term.offset)
    before = np.array(False) if term.left is None else distance < -term.left
    after = np.array(False) if term.right is None else distance > term.right
    keep: Array = np.array(True) if term.regions else ~before & ~after
    gain: Array = np.zeros(()) if term.bias is None else term.bias.astype(np.float64)
    if term.mask is not None:
        keep = keep & term.mask
    if term.least is not None:
        keep = keep & (term.least <= term.labels)
    if term.most is not None:
        keep = keep & (term.most >= term.labels)
    if term.slopes is not None:
        gain = gain + term.slopes * (np.abs(distance) if term.absolute else distance)
    if term.table is not None:
        table = np.broadcast_to(
            term.table, (batch, heads, 3 if term.regions else 1, term.table.shape[-1])
        )
        region = np.where(before, 0, np.where(after, 2, 1)) * term.regions
        index = np.asarray(term.row_index) + (
            np.arange(keys) if term.key_index is None else term.key_index
        )
        found = table[
            np.arange(batch)[:, None, None, None], np.arange(heads)[:, None, None], region, index
        ]
        return (
            (keep & found, gain) if term.gains is None else (keep, gain + found.astype(np.float64))
        )
    return keep, gain


def _softmax(values: Array, attention: Attention[Array]) -> Array:
    sinks = np.array(-np.inf) if attention.sinks is None else attention.sinks.astype(np.float64)
    top = np.maximum(values.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
    top = np.where(top == -np.inf, 0, top)
    weights = np.exp(values - top)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - top)
    return np.where(total > 0 if attention.nan_guard else total != 0, weights / total, 0)
