"""Random calls of the op, over all of its features."""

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
