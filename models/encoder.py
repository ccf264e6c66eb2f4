"""A small encoder from token ids to hidden states, with hooks for the tests of packing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np

from models.net import MIN, Net

WIDTH, HEADS, LONGEST = 32, 4, 64


class Encoder:
    """`between(x)` gets each tensor of [batch, length, WIDTH] in turn, and may change it."""

    def __init__(
        self,
        *,
        opset: int = 17,
        fill: float = MIN,
        causal: bool = False,
        sizes: tuple[int | str, int | str] = ("batch", "length"),
        between: Callable[[Encoder, str], str] = lambda _, x: x,
    ) -> None:
        net = self.net = Net(opset)
        self._seeds: Iterator[int] = count()
        self._between, self._causal = between, causal
        self.ids = net.input("input_ids", sizes, np.int64)
        self.mask = net.input("attention_mask", sizes, np.int64)
        self._bias = net.Mul(net.Sub(1.0, net.cast(net.unsqueeze(self.mask, 1, 2))), fill)
        positions = net.Gather(self.random(LONGEST, WIDTH), net.arange(self.ids, 1))
        x = between(self, net.Add(net.Gather(self.random(50, WIDTH), self.ids), positions))
        for _ in range(2):
            x = between(self, self._norm(net.Add(x, self._attention(x))))
            x = between(self, self._norm(net.Add(x, self.linear(net.Relu(self.linear(x))))))
        self.hidden = x

    def random(self, *shape: int) -> Any:
        return np.random.default_rng(next(self._seeds)).standard_normal(shape, np.float32)

    def linear(self, x: str) -> Any:
        product = self.net.MatMul(x, self.random(WIDTH, WIDTH) / 6)
        return self._between(self, self.net.Add(product, self.random(WIDTH)))

    def _norm(self, x: str) -> Any:
        net = self.net
        if net.opset >= 17:
            return net.LayerNormalization(x, np.ones(WIDTH, np.float32), self.random(WIDTH) / 4)
        x = net.Sub(x, net.ReduceMean(x, axes=[-1]))
        return net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), axes=[-1]), 1e-5)))

    def _attention(self, x: str) -> Any:
        net, order = self.net, [0, 2, 1, 3]
        q, k, v = (
            net.Transpose(net.Reshape(self.linear(x), [0, 0, HEADS, WIDTH // HEADS]), perm=order)
            for _ in range(3)
        )

        def scores(s: str) -> Any:
            s = net.Add(net.Mul(s, 0.3), self._bias)
            return net.Where(net.Less(net.distance(q, k), 1), s, MIN) if self._causal else s

        y = net.Reshape(net.Transpose(net.attention(q, k, v, scores), perm=order), [0, 0, WIDTH])
        return self.linear(y)
