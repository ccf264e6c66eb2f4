"""The benchmark's shapes, their data, and the plain graph that computes each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from fusion_pass.op import reference
from fusion_pass.op.attention import Attention, Operand, Term
from models.net import Net

ROTATED_SETS = 8  # of K and V in decoding, so that they come from memory as a real cache would


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    padded: bool = False
    causal: bool = False
    alibi: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def sizes(self) -> str:
        sizes = (self.batch, self.heads, self.kv_heads, self.queries, self.keys, self.size)
        return ", ".join(map(str, sizes))

    @property
    def flops(self) -> float:
        """Of the dense computation."""
        return 4.0 * self.batch * self.heads * self.queries * self.keys * self.size


ROWS = (
    Row("encoder", 8, 12, 12, 128, 128, 64),
    Row("padded", 4, 12, 12, 512, 512, 64, padded=True),
    Row("vision", 4, 12, 12, 197, 197, 64),
    Row("audio", 1, 6, 6, 1500, 1500, 64),
    Row("alibi", 1, 16, 16, 1024, 1024, 128, causal=True, alibi=True),
    Row("causal", 1, 14, 2, 2048, 2048, 64, causal=True),
    Row("decode", 1, 32, 8, 1, 4096, 128),
)

CUDA_ROWS = (
    Row("encoder", 32, 12, 12, 128, 128, 64),
    Row("padded", 16, 12, 12, 512, 512, 64, padded=True),
    Row("vision", 64, 12, 12, 197, 197, 64),
    Row("audio", 8, 12, 12, 1500, 1500, 64),
    Row("alibi", 4, 32, 32, 2048, 2048, 128, causal=True, alibi=True),
    Row("causal", 4, 32, 8, 4096, 4096, 128, causal=True),
    Row("short-causal", 16, 12, 12, 512, 512, 64, causal=True),
    Row("decode-1", 1, 32, 8, 1, 2048, 128),
    Row("decode", 8, 32, 8, 1, 8192, 128),
)

# For OpenVINO's GPU plugin. The long rows' batches are cut, so that the peers' scores fit.
GPU_ROWS = (
    *CUDA_ROWS[:4],
    Row("alibi", 2, 32, 32, 2048, 2048, 128, causal=True, alibi=True),
    Row("causal", 1, 32, 8, 4096, 4096, 128, causal=True),
    Row("causal16", 1, 16, 4, 4096, 4096, 128, causal=True),
    CUDA_ROWS[-1],
)


class Data:
    """Random [B, H, S, D] tensors for a row, with its mask in every form that a peer may want."""

    def __init__(self, row: Row, *, rotate: bool = True, dtype: type = np.float32) -> None:
        self.row, self.dtype, rng = row, dtype, np.random.default_rng(0)
        self.fill = float(np.finfo(dtype).min)

        def normal(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)

        self.query = normal(row.batch, row.heads, row.queries, row.size)
        self.sets = [
            normal(2, row.batch, row.kv_heads, row.keys, row.size)
            for _ in range(ROTATED_SETS if rotate and row.queries == 1 else 1)
        ]
        self.lengths = np.linspace(row.keys / 8, row.keys, row.batch).round().astype(np.int64)
        real = np.arange(row.keys) < self.lengths[:, None, None, None]
        self.padding = np.where(real, 0, self.fill).astype(dtype)
        slopes = 2.0 ** (-8 * np.arange(1, row.heads + 1) / row.heads)
        self.slopes = slopes.reshape(1, -1, 1, 1).astype(dtype)

    @cached_property
    def dense_mask(self) -> np.ndarray | None:
        row = self.row
        if not row.causal:
            return np.repeat(self.padding, row.queries, axis=2) if row.padded else None
        distance = np.arange(row.keys) - np.arange(row.queries)[None, None, :, None]
        inside = self.slopes * distance.astype(np.float32) if row.alibi else 0
        return np.where(distance <= 0, inside, self.fill).astype(self.dtype)

    @cached_property
    def expected(self) -> np.ndarray:
        """For the first set of K and V, in float64."""
        return self._attend(slice(None), slice(None))

    @cached_property
    def expected_sample(self) -> np.ndarray:
        """The same for the first batch entry's first head alone."""
        return self._attend(slice(1), slice(1))

    def _attend(self, batch: slice, heads: slice) -> np.ndarray:
        row, (key, value) = self.row, self.sets[0]
        term = Term(
            bias=self.padding[batch] if row.padded else None,
            slopes=self.slopes[:, heads] if row.alibi else None,
            right=0 if row.causal else None,
            fill=self.fill,
        )
        operands = (Operand(x[batch, heads]) for x in (self.query, key, value))
        return reference.attend(Attention(*operands, scale=row.size**-0.5, terms=(term,)))


def plain_graph(data: Data) -> onnx.ModelProto:
    """MatMul, Softmax, MatMul with dynamic lengths; the graph builds causal and ALiBi masks."""
    row, net = data.row, Net(dtype=data.dtype)
    q = net.input("q", ["batch", row.heads, "queries", row.size])
    k, v = (net.input(name, ["batch", row.kv_heads, "keys", row.size]) for name in "kv")

    def scores(x: str) -> str:
        x = net.Mul(x, row.size**-0.5)
        if row.padded:
            return net.Add(x, net.input("mask", ["batch", 1, 1, "keys"]))
        if row.causal:
            distance = net.distance(q, k)
            inside = net.Mul(data.slopes, net.cast(distance)) if row.alibi else 0.0
            return net.Add(x, net.Where(net.LessOrEqual(distance, 0), inside, data.fill))
        return x

    repeated = (net.repeat_heads(x, row.kv_heads, row.group) for x in (k, v))
    return net.model(net.attention(q, *repeated, scores))
