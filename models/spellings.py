"""A seeded generator of ways to spell attention, and of near misses that only look like it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from models.net import MIN, Net

FILLS = (MIN, -np.inf, -10000.0, -1e9, -100.0)


@dataclass(frozen=True)
class Spelling:
    model: onnx.ModelProto
    feeds: list[dict[str, np.ndarray]]
    is_attention: bool  # if so, it must be fused; if not, it may be, but only exactly


def spell(seed: int) -> Spelling:
    return _Speller(seed).spelling()


class _Speller:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.net = Net(self.pick(11, 13, 17, 18, 21))
        self.is_attention = True
        # When all the sizes are equal, shapes cannot reveal a wrong transpose.
        self.square = self.chance(0.25)
        self.kv_heads, self.group, self.size = (
            self.pick((4, 1, 4), (2, 2, 4), (1, 4, 4))
            if self.square
            else (self.pick(1, 2, 3), self.pick(1, 1, 2), self.pick(3, 8))
        )
        self.heads = self.kv_heads * self.group
        self.static = self.chance(0.2)
        self.sizes = [self._draw_sizes() for _ in range(1 if self.static else 3)]
        self.feeds: list[dict[str, np.ndarray]] = [{} for _ in self.sizes]

    def pick(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def miss(self, probability: float = 0.03) -> bool:
        """Whether to stray from attention here."""
        strays = self.chance(probability)
        self.is_attention &= not strays
        return strays

    def _draw_sizes(self) -> dict[str, int]:
        if self.square:
            return {"batch": 4, "queries": 4, "keys": 4}
        return {
            "batch": self.pick(1, 2, 3),
            "queries": self.pick(1, 5, 7, 19),
            "keys": self.pick(1, 5, 7, 30),
        }

    def input(self, shape: list[Any], draw: Any = None, dtype: Any = np.float32) -> str:
        name = f"input{len(self.feeds[0])}"
        for sizes, feed in zip(self.sizes, self.feeds, strict=True):
            actual = [sizes.get(size, size) for size in shape]
            feed[name] = np.asarray((draw or self.rng.standard_normal)(actual)).astype(dtype)
        return self.net.input(
            name, list(self.feeds[0][name].shape) if self.static else shape, dtype
        )

    def operand(self, heads: int, length: str) -> str:
        """[B, heads, length, size], from one of the forms in which models hold it."""
        net, form = self.net, self.pick("split", "merged", "sequence first", "as is")
        if form == "as is":
            return self.input(["batch", heads, length, self.size])
        if form == "split":
            return net.Transpose(self.input(["batch", length, heads, self.size]), perm=[0, 2, 1, 3])
        first = form == "sequence first"
        x = self.input([*([length, "batch"] if first else ["batch", length]), heads * self.size])
        sizes = self.pick((heads, self.size), (-1, self.size), (heads, -1))
        shape = self.pick([0, 0, *sizes], net.shape(net.size(x, 0), net.size(x, 1), *sizes))
        if self.chance(0.1):  # features before heads: attention still, but in another layout
            return net.Transpose(
                net.Reshape(x, [0, 0, self.size, heads]),
                perm=[1, 3, 0, 2] if first else [0, 3, 1, 2],
            )
        if not first and self.chance(0.1):  # a view that forgets to transpose
            return net.Reshape(x, [0, heads, -1, self.size])
        return net.Transpose(net.Reshape(x, shape), perm=[1, 2, 0, 3] if first else [0, 2, 1, 3])

    def repeated(self, x: str) -> str:
        net, form = self.net, self.pick("expand", "expand", "tile", "gather", "cycle")
        if self.group == 1 or (self.kv_heads == 1 and self.chance(0.3)):
            return x
        if form == "cycle":  # heads 0, 1, 0, 1 instead of 0, 0, 1, 1
            return net.Tile(x, [1, self.group, 1, 1])
        if form == "gather":
            return net.Gather(x, np.repeat(np.arange(self.kv_heads), self.group), axis=1)
        if form == "tile":
            return net.Reshape(
                net.Tile(net.unsqueeze(x, 2), [1, 1, self.group, 1, 1]),
                [0, self.heads, -1, self.size],
            )
        return net.repeat_heads(x, self.kv_heads, self.group)

    def scaled(self, x: str, probability: float = 0.3) -> str:
        if not self.chance(probability):
            return x
        net = self.net
        factor = self.pick(0.3, 1.0, -0.7, 1.5, None) or self.input([], lambda _: 0.6)
        return self.pick(
            lambda: net.Mul(x, factor), lambda: net.Mul(factor, x), lambda: net.Div(x, factor)
        )()

    def predicate(self, depth: int = 2) -> str:
        net, kind = (
            self.net,
            self.pick("band", "band", "padding", "lengths", "dense", "both", "both", "stored"),
        )
        if kind == "both" and depth:
            parts = self.predicate(depth - 1), self.predicate(depth - 1)
            return self.pick(net.And, net.And, net.And, net.Or, net.Xor)(*parts)
        if kind == "padding":
            mask = self.input(
                ["batch", "keys"], lambda shape: self.rng.random(shape) < 0.7, np.int64
            )
            return net.unsqueeze(self.pick(net.cast(mask, bool), net.Equal(mask, 1)), 1, 2)
        if kind == "lengths":
            lengths = self.input(["batch"], lambda shape: self.rng.integers(0, 8, shape), np.int64)
            return net.Less(net.arange(self.k, 2), net.unsqueeze(lengths, 1, 2, 3))
        if kind == "dense":
            return self.input(
                [self.pick(1, "batch"), 1, "queries", "keys"],
                lambda s: self.rng.random(s) < 0.8,
                bool,
            )
        lengths = net.shape(net.size(self.q, 2), net.size(self.k, 2))
        if kind == "stored":
            table = np.tril(np.ones((32, 32), bool), self.pick(0, 0, 2))
            table &= ~np.tril(table, -4) | self.chance(0.7)
            table[3, 1] ^= self.chance(0.2)  # no longer a band
            return net.Slice(table, [0, 0], lengths, [0, 1])
        if net.opset >= 14 and self.chance(0.25):
            ones = net.Expand(1.0, lengths)
            return net.cast(net.Trilu(ones, self.pick(0, 1, -2), upper=self.pick(0, 0, 1)), bool)
        return self.comparison()

    def distance(self) -> str:
        net = self.net
        rows, columns = net.unsqueeze(net.arange(self.q, 2), 1), net.arange(self.k, 2)
        form = self.pick("top", "end", "given", "positions", "stretched")
        if form == "end":
            return net.distance(self.q, self.k)
        if form == "given":
            rows = net.Add(
                rows,
                self.input(["batch", 1, 1, 1], lambda s: self.rng.integers(-3, 5, s), np.int64),
            )
        elif form == "positions":
            rows = self.input(["queries", 1], lambda s: self.rng.integers(0, 9, s), np.int64)
        elif form == "stretched":
            columns = net.Mul(columns, self.pick(1, 2))
        return net.Sub(columns, rows)

    def comparison(self) -> str:
        net, distance = self.net, self.distance()
        distance = self.pick(distance, distance, net.Neg(distance), net.Abs(distance))
        ops = [net.Less, net.Less, net.Greater, net.Equal] + [
            net.LessOrEqual,
            net.GreaterOrEqual,
        ] * (net.opset >= 12)
        bound = self.pick(0, 1, 1, 3, -2)
        if self.chance(0.2):
            return self.pick(*ops)(net.cast(distance), self.pick(float(bound), bound + 0.5))
        result = self.pick(*ops)(*self.pick((distance, bound), (bound, distance)))
        return net.Not(result) if self.chance(0.2) else result

    def additive(self, depth: int = 1) -> str:
        net, fill = self.net, self.pick(*FILLS)
        kind = self.pick("where", "where", "arithmetic", "bias", "alibi", "sum", "nested")
        if kind == "bias":
            return self.input(
                [self.pick(size, 1) for size in ("batch", self.heads, "queries", "keys")]
            )
        if kind == "alibi":
            distance = net.cast(self.distance())
            slopes = self.rng.uniform(-0.5, 0.5, (self.heads, 1, 1)).astype(np.float32)
            return net.Mul(slopes, self.pick(distance, net.Abs(distance), net.Neg(distance)))
        if kind == "arithmetic":
            return net.Mul(net.Sub(1.0, net.cast(self.predicate())), max(fill, MIN))
        if kind == "sum" and depth:
            return net.Add(self.additive(0), self.additive(0))
        inside = self.additive(0) if kind == "nested" and depth else 0.0
        return self.pick(
            net.Where(self.predicate(), inside, fill), net.Where(self.predicate(), fill, inside)
        )

    def scores(self, x: str) -> str:
        net, x = self.net, self.scaled(x, 0.6)
        if self.chance(0.15):
            x = net.Mul(net.Tanh(net.Div(x, 3.0)), self.pick(3.0, 2.0, -3.0))
        for _ in range(self.pick(0, 1, 1, 2)):
            kind = self.pick("add", "add", "add", "where", "times", "floor", "cast", "scale")
            if kind == "add":
                term = self.additive()
                x = self.pick(
                    lambda a, b: net.Add(a, b),
                    lambda a, b: net.Add(b, a),
                    lambda a, b: net.Sub(a, net.Neg(b)),
                )(x, term)
            elif kind == "where":
                x = net.Where(
                    self.predicate(), *self.pick((x, self.pick(*FILLS)), (self.pick(*FILLS), x))
                )
            elif kind == "floor":
                x = net.Max(x, self.pick(MIN, -2.0))
            elif kind == "cast":
                x = net.cast(x)
            elif kind == "scale":
                x = net.Mul(x, self.pick(0.5, 2.0))
            elif self.miss(1):
                x = net.Mul(x, net.cast(self.predicate()))
        return self.spoiled(x)

    def spoiled(self, x: str) -> str:
        if not self.miss(0.08):
            return x
        net = self.net
        return self.pick(
            lambda: net.Relu(x),
            lambda: net.Tanh(x),
            lambda: net.Add(x, x),
            lambda: net.Add(x, 0.1),
            lambda: net.Mul(x, 1.5),
            lambda: net.Min(x, 0.2),
            lambda: net.Mul(x, self.input(["keys"])),
            lambda: net.Where(self.predicate(), x, 0.0),
            lambda: net.cast(net.cast(x, np.float16)),
            lambda: net.Sub(x, net.ReduceSum(x)),
            lambda: (
                net.Transpose(x, perm=self.pick([0, 1, 3, 2], [1, 0, 2, 3]))
                if self.square and self.kv_heads > 1
                else x
            ),
        )()

    def fold(self, x: str) -> str:
        return self.net.Reshape(x, self.net.shape(-1, self.net.size(x, 2), self.net.size(x, 3)))

    def unfold(self, x: str) -> str:
        return self.net.Reshape(
            x, self.net.shape(-1, self.heads, self.net.size(x, 1), self.net.size(x, 2))
        )

    def product(self, a: str, b: str, *, transposed: bool) -> str:
        """a @ b, or a @ bᵀ"""
        net, form = self.net, self.pick("plain", "plain", "einsum", "folded", "swapped")
        whole = self.kv_heads > 1 or self.group == 1  # K and V have all the heads
        if form == "einsum" and net.opset >= 12 and whole:
            return net.Einsum(a, b, equation=f"bhmk,bh{'nk' if transposed else 'kn'}->bhmn")
        if form == "swapped":
            flip = [0, 1, 3, 2]
            return net.Transpose(
                net.MatMul(
                    b if transposed else net.Transpose(b, perm=flip), net.Transpose(a, perm=flip)
                ),
                perm=flip,
            )
        if form == "folded" and whole:
            b = self.fold(b)
            return self.unfold(
                net.MatMul(self.fold(a), net.Transpose(b, perm=[0, 2, 1]) if transposed else b)
            )
        return net.MatMul(a, net.Transpose(b, perm=[0, 1, 3, 2]) if transposed else b)

    def spelling(self) -> Spelling:
        net = self.net
        self.q = self.operand(self.heads, "queries")
        self.k, v = (self.repeated(self.operand(self.kv_heads, "keys")) for _ in range(2))
        scores = self.scores(
            self.product(self.scaled(self.q), self.scaled(self.k), transposed=True)
        )
        p = net.Softmax(scores, axis=self.pick(1, 2) if self.miss() else self.pick(3, -1))
        p = self.spoiled(self.pick(p, p, net.nan_guard(p), net.cast(p), net.Identity(p)))
        y = self.product(p, self.scaled(v, 0.1), transposed=False)
        for step in range(self.pick(0, 1, 2, 2)):
            y = (
                net.Reshape(y, [0, 0, -1])
                if step
                else net.Transpose(
                    y, perm=self.pick([0, 2, 1, 3], [0, 2, 1, 3], [2, 0, 1, 3], [0, 1, 3, 2])
                )
            )
        extra = [self.pick(scores, p)] if self.miss() else [net.Shape(scores)] * self.chance(0.1)
        return Spelling(net.model(y, *extra), self.feeds, self.is_attention)
