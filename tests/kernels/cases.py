"""Random calls of the op, over all of its features."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from fusion_pass.op import reference
from fusion_pass.op.attention import Action, Attention, Layout, Operand, Term
from models.net import MIN
from tests.kernels.harness import OUTPUT_ROUNDING

ORDERS = ("bhsd", "bshd", "sbhd", "shbd", "hbsd", "hsbd")
FILLS = (-np.inf, MIN, -65504.0, -10000.0, -100.0, 0.0)


def key_mask(rng, batch, keys):
    """Right padding, left padding or holes, with some sequences empty and some whole."""
    lengths = rng.choice([0, 1, max(keys - 1, 0), keys, *rng.integers(0, keys + 1, 4)], batch)
    mask = np.arange(keys) < lengths[:, None, None, None]
    return [mask, mask[..., ::-1], rng.permutation(mask, axis=3)][rng.integers(3)]


def random_term(rng, sizes, dtype):
    def pick(*options):
        return options[rng.integers(len(options))]

    def shape(axes=4):
        return [pick(size, 1) if axis < axes else 1 for axis, size in enumerate(sizes)]

    def maybe(make, chance=0.3):
        return make() if rng.random() < chance else None

    if rng.random() < 0.08:
        return Term(action=Action.FLOOR, fill=pick(MIN, -3.0))
    batch, _, _, keys = sizes
    fill = pick(*FILLS)
    padding = np.where(key_mask(rng, batch, keys), 0, fill).astype(np.float32)
    bias = pick(padding, rng.standard_normal(shape()).astype(pick(dtype, np.float32)))
    return Term(
        bias=maybe(lambda: bias, 0.4),
        mask=maybe(lambda: pick(key_mask(rng, batch, keys), rng.random(shape()) < 0.7), 0.4),
        slopes=maybe(lambda: rng.uniform(-0.2, 1, shape(3)).astype(np.float32), 0.2),
        offset=maybe(lambda: rng.integers(-9, 9, shape(3))),
        left=maybe(lambda: int(rng.integers(-2, 40))),
        right=maybe(lambda: pick(0, 0, int(rng.integers(-3, 20))), 0.5),
        from_end=pick(True, False),
        absolute=pick(True, False),
        action=pick(Action.ADD, Action.REPLACE),
        fill=fill,
    )


def with_indexing(rng, term, sizes, dtype):
    """The term with labels, a table or both, or as a mask after the softmax."""

    def pick(*options):
        return options[rng.integers(len(options))]

    batch, heads, queries, keys = sizes
    rows = (pick(batch, 1), pick(heads, 1, 1), queries, 1)
    if term.action is Action.FLOOR:
        return term
    if rng.random() < 0.2:
        term = replace(term, action=Action.ZERO, fill=0.0, bias=None, slopes=None)
    if pick(True, False):
        labels = rng.integers(-2, 3, (pick(batch, 1), 1, 1, pick(keys, keys, 1)))
        least = rng.integers(-2, 3, rows)
        if pick(True, False):  # documents, one after another
            labels, least = np.sort(labels, axis=3), np.sort(least, axis=2)
        bounds = pick((least, least), (least, None), (None, least), (least, least + 1))
        term = replace(term, labels=labels, least=bounds[0], most=bounds[1])
    if term.labels is not None and pick(True, False):
        return term
    key_index = pick(
        None, None, np.arange(keys) // 7, np.arange(keys) % 7, rng.integers(0, 900, keys)
    )
    row_index = pick(np.arange(queries)[::-1, None], rng.integers(0, 3, rows) * keys, np.array(0))
    length = (
        1 + row_index.max(initial=0) + (keys - 1 if key_index is None else key_index.max(initial=0))
    )
    regions = pick(True, False) and (term.left or 0) + (term.right or 0) >= 0
    shape = (pick(batch, 1), pick(heads, 1), 3 if regions else 1, length)
    runs = np.repeat(rng.random((*shape[:3], length // 50 + 1)) < 0.6, 50, axis=3)[..., :length]
    term = replace(term, row_index=row_index, key_index=key_index, regions=regions)
    if term.action is Action.ZERO or pick(True, False):
        return replace(term, keeps=pick(runs, rng.random(shape) < 0.7))
    gains = rng.standard_normal(shape).astype(pick(dtype, np.float32))
    return replace(term, gains=pick(gains, np.where(runs, 0, pick(*FILLS)).astype(np.float32)))


def random_indexed(seed, precision="fp32", *, large=False):
    """A call whose terms have labels and tables."""
    op, rng = random_attention(seed, precision, large=large), np.random.default_rng(seed)
    sizes, dtype = reference.scores(op).shape, op.query.tensor.dtype
    terms = op.terms or (Term(fill=MIN),)
    return replace(op, terms=tuple(with_indexing(rng, x, sizes, dtype) for x in terms))


def random_attention(seed, precision="fp32", *, large=False):
    """A `large` call has several of a GPU's tiles each way, and the head sizes of real models."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def operand(batch, heads, length, size):
        order = pick(*ORDERS)
        layout = Layout(order, pick(0, heads) if order[2] == "h" else 0)
        data = rng.standard_normal((batch, heads, length, size))
        return Operand(reference.stored(data, layout).astype(dtype), layout)

    dtype = pick(np.dtype(np.float32), *OUTPUT_ROUNDING)
    batch, kv_heads, group = pick(1, 2, 3), pick(1, 2, 3), pick(1, 1, 2, 3, 7)
    queries = pick(1, 1, 2, int(rng.integers(1, 20)), int(rng.integers(1, 150)))
    keys = pick(int(rng.integers(1, 20)), int(rng.integers(1, 700)), queries)
    size = pick(1, 8, 16, 40, 64, int(rng.integers(1, 80)))
    if large:
        dtype = pick(*OUTPUT_ROUNDING, np.dtype(np.float16))
        batch, kv_heads, group = pick((2, 1, 1), (1, 2, 2), (2, 1, 2), (3, 1, 1))
        queries = pick(1, 5, 128, 250, 380, 500, *map(int, rng.integers(33, 520, 2)))
        keys = pick(int(rng.integers(33, 1400)), 1024, max(queries, 700))
        size = pick(32, 40, 64, 64, 64, 80, 96, 128, 128, 256)
    heads = kv_heads * group
    sizes = (batch, heads, queries, keys)
    return Attention(
        operand(batch, heads, queries, size),
        operand(pick(batch, batch, 1), kv_heads, keys, size),
        operand(
            pick(batch, batch, 1),
            pick(kv_heads, kv_heads, 1),
            keys,
            pick(size, size, 8 * int(rng.integers(1, 33)))
            if large
            else pick(size, int(rng.integers(1, 80))),
        ),
        pick(Layout("bshd", heads), *map(Layout, ORDERS)),
        scale=pick(size**-0.5, 1.0, -0.3),
        scales=pick(None, None, rng.uniform(0.5, 1, (heads, 1, 1)).astype(np.float32)),
        softcap=pick(0.0, 0.0, 0.0, 2.0, 50.0),
        terms=tuple(random_term(rng, sizes, dtype) for _ in range(pick(0, 1, 1, 2, 3))),
        sinks=pick(None, None, None, rng.standard_normal((heads, 1, 1)).astype(np.float32)),
        nan_guard=pick(True, False),
        precision=precision,
    )


seeds = st.integers(0, 2**32)


def random_packed(seed):
    """Sequences with padding on either side or in holes, and some that are full or empty."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    dtype = np.dtype(pick(np.dtype(np.float32), *OUTPUT_ROUNDING))
    batch, length = pick(1, 2, 5), pick(1, 7, 40, int(rng.integers(1, 300)))
    kv_heads, group, size = pick(1, 3), pick(1, 2), pick(8, 22, 32)
    place, is_full = np.arange(length), pick(True, False, False, False, False)
    present = [
        pick(place < n, place >= n, abs(place - n) < 9, rng.random(length) < 0.6) | is_full
        for n in rng.integers(0, length + 1, batch)
    ]
    present = np.reshape(present, (batch, 1, 1, length))
    heads, count = kv_heads * group, int(present.sum())

    def operand(heads):
        layout = pick(Layout("bshd", heads), *map(Layout, ORDERS))
        data = rng.standard_normal((1, heads, count, size))
        return Operand(reference.stored(data, layout).astype(dtype), layout)

    sizes = (batch, heads, length, length)
    op = Attention(
        *map(operand, (heads, kv_heads, kv_heads)),
        pick(Layout("bshd", heads), Layout()),
        scale=size**-0.5,
        scales=pick(None, rng.uniform(0.5, 1, (batch, 1, length, 1)).astype(np.float32)),
        sinks=pick(None, None, rng.standard_normal((heads, length, 1)).astype(np.float32)),
        terms=tuple(random_term(rng, sizes, dtype) for _ in range(pick(0, 1, 2))),
        slots=np.where(present, present.cumsum().reshape(present.shape) - 1, -1),
    )
    if pick(True, False):
        op = replace(op, terms=tuple(with_indexing(rng, x, sizes, dtype) for x in op.terms))
    if pick(True, False):
        return op
    cos, sin = rng.uniform(-0.7, 0.7, (2, 1, 1, count, size)).astype(dtype)
    return replace(op, rotated=size, cos=cos, sin=sin)


def random_step(seed, dtype=None):
    """A call with a cache, a rotation or packed matrices. Rows after a length hold NaN."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    dtype = np.dtype(dtype or pick(np.dtype(np.float32), *OUTPUT_ROUNDING))
    batch, kv_heads, group = pick(1, 2, 3), pick(1, 2, 3), pick(1, 3, 4)
    heads, new, size = kv_heads * group, pick(1, 1, 2, 5, 40, 290), pick(8, 16, 22, 64)
    if pick(True, False):
        packed, total = normal(batch, new, (heads + 2 * kv_heads) * size), heads + 2 * kv_heads
        parts = (0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)
        matrices = [Operand(packed, Layout("bshd", total, *part)) for part in parts]
    else:
        layouts = [(n, pick(Layout(), Layout("bshd", n))) for n in (heads, kv_heads, kv_heads)]
        matrices = [
            Operand(reference.stored(normal(batch, n, new, size), x), x) for n, x in layouts
        ]
    op = Attention(*matrices, pick(Layout(), Layout("bshd", heads)), scale=size**-0.5)
    cached = pick(True, True, True, False)
    if not cached or pick(True, False):
        count = pick(size, 2 * int(rng.integers(1, size // 2)))
        width, positions = (
            pick(count, count // 2),
            pick(None, rng.integers(0, 9, (batch, 1, new, 1))),
        )
        shape = (pick(batch, 1), 1, new, width) if positions is None else (9, width)
        cos, sin = (rng.uniform(-0.7, 0.7, shape).astype(dtype) for _ in range(2))
        op = replace(
            op, rotated=count, interleaved=pick(True, False), cos=cos, sin=sin, positions=positions
        )
    if not cached:
        return op

    before = pick(0, 3, int(rng.integers(700)))
    rows, keys = before, before + new
    if pick(True, True, False):
        rows = pick(before, keys, keys + 7)
        op = replace(op, extent=np.ones(keys, bool), clears=pick(True, False))
    kind = np.dtype(pick(dtype, dtype, np.int8, *OUTPUT_ROUNDING))
    pasts = [normal(batch, kv_heads, rows, size).astype(np.float32) for _ in range(2)]
    if op.extent is not None and pick(True, False):
        starts = rng.integers(0, before + 1, (batch, 1, 1, 1))
        op = replace(op, starts=starts, lengths=starts + rng.integers(0, new + 1, starts.shape))
    if kind == np.int8:
        shape = pick((1,), (1, kv_heads, 1, size))
        scales = [rng.uniform(0.02, 0.04, shape).astype(np.float32) for _ in range(2)]
        op = replace(op, key_scales=scales[0], value_scales=scales[1])
        pasts = [(30 * x).clip(-128, 127) for x in pasts]
    else:
        is_stale = np.arange(rows)[:, None] >= (before if op.starts is None else op.starts)
        pasts = [np.where(is_stale, np.nan, x) for x in pasts]
    layout = pick(Layout(), Layout(), Layout("bshd"), Layout("bshd", kv_heads))
    key, value = (reference.stored(x, layout).astype(kind) for x in pasts)
    causal = Term(
        right=0, left=pick(None, 30), offset=op.starts, from_end=op.starts is None, fill=-np.inf
    )
    op = replace(
        op, past_key=key, past_value=value, cache=layout, terms=pick((), (causal,), (causal,))
    )
    if op.starts is None or pick(True, False):
        return op
    if op.rotated:
        cos, sin = rng.uniform(-0.7, 0.7, (2, keys + 9, width)).astype(dtype)
        op = replace(op, cos=cos, sin=sin)
    terms = tuple(replace(x, offset=None, from_end=True) for x in op.terms)
    last = np.where(op.starts, op.starts + new, op.lengths.clip(1)).ravel().astype(np.int32) - 1
    return replace(op, starts=None, lengths=None, last=last, terms=terms)
