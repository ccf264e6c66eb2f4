"""Calls that reach the CUDA kernel's rarer ways, for its tests and for the sanitizer."""

import numpy as np

from fusion_pass.op.attention import Action, Attention, Layout, Operand, Term
from models.generating import tables
from tests.support import normal, qkv_feed

CAUSAL = Term(right=0, from_end=True, action=Action.REPLACE, fill=-np.inf)


def plain(queries, keys, size, *terms, dtype=np.float16, outlier=1, batch=2, **fields):
    feed = qkv_feed(batch, 2, 1, queries, keys, size, dtype)
    feed["k"][0, :, -1] *= outlier
    return Attention(*map(Operand, feed.values()), scale=size**-0.5, terms=terms, **fields)


def blocks(queries, keys, fill, size=64, **fields):
    """Each 256 rows see a few stretches of keys, with hidden ones between them."""
    stretches = (np.arange(keys) // 200 + np.arange(queries)[:, None] // 256) % 4 == 0
    return plain(queries, keys, size, Term(mask=stretches, fill=fill), **fields)


def stepping(last, new=1, room=1200, size=64, group=4, dtype=np.float16, cache=None, seed=0):
    """As GroupQueryAttention: packed QKV, a rotation, and a cache with NaN after each length."""
    last, kv_heads = np.int32(last), 2
    heads, total = kv_heads * group, kv_heads * (group + 2)
    packed = normal(len(last), new, total * size, seed=seed).astype(dtype)
    parts = (0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)
    pasts = [normal(len(last), kv_heads, room, size, seed=n) for n in (1, 2)]
    scales = [None, None]
    if cache == np.int8:
        pasts = [(30 * x).clip(-128, 127) for x in pasts]
        scales = np.random.default_rng(0).uniform(0.02, 0.04, (2, 1, kv_heads, 1, size))
        scales = scales.astype(np.float32)
    else:
        is_stale = np.arange(room)[:, None] > last.reshape(-1, 1, 1, 1) - new
        pasts = [np.where(is_stale, np.nan, x) for x in pasts]
    cos, sin = tables(room, size, dtype)
    return Attention(
        *(Operand(packed, Layout("bshd", total, *part)) for part in parts),
        Layout("bshd", heads),
        scale=size**-0.5,
        terms=(CAUSAL,),
        **{"rotated": size, "cos": cos, "sin": sin, "last": last},
        **{"past_key": pasts[0].astype(cache or dtype), "key_scales": scales[0]},
        **{"past_value": pasts[1].astype(cache or dtype), "value_scales": scales[1]},
        extent=np.ones((0, np.clip(last.max(), new - 1, room - 1) + 1), bool),
    )


def packed(length, size, *terms, dtype=np.float16):
    """Sequences with padding on the right, on the left and in holes; a full and an empty one."""
    place, rng = np.arange(length), np.random.default_rng(0)
    rows = [place < length * 0.3, place > length * 0.45, rng.random(length) < 0.7]
    present = np.array([*rows, place >= 0, place < 0, place < length * 0.8])[:, None, None]
    shape = 1, present.sum(), 3 * size
    return Attention(
        *(Operand(normal(*shape, seed=n).astype(dtype), Layout("bshd", 3)) for n in range(3)),
        Layout("bshd", 3),
        scale=size**-0.5,
        terms=terms,
        slots=np.where(present, present.cumsum().reshape(present.shape) - 1, -1),
    )


def rounded(size=128, *terms, **fields):
    """Long enough for the mode int8 to take integers on Hopper."""
    return plain(1030, 8200, size, *terms, batch=1, precision="int8", **fields)
