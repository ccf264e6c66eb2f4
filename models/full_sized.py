"""Full-sized transformers for timing, spelled as exporters spell them.

Their layers share one set of random weights, so that they are quick to build.
"""

from __future__ import annotations

import numpy as np
import onnx

from models.generating import MS, counts_of, tables
from models.net import Net

_VOCABULARY = 1000


class _Builder:
    def __init__(self, dtype: type, width: int, head_size: int, masked: str = "sequence") -> None:
        self.net, self.width, self.head_size = Net(20, dtype), width, head_size
        self.ids = self.net.input("input_ids", ["batch", "sequence"], np.int64)
        self.padding = self.net.input("attention_mask", ["batch", masked], np.int64)
        self.fill = float(np.finfo(dtype).min)
        self._rng, self._weights = np.random.default_rng(0), {}

    def weight(self, name: str, *shape: int, deviation: float) -> str:
        if name not in self._weights:
            data = self._rng.standard_normal(shape, np.float32) * deviation
            self._weights[name] = self.net.weight(data.astype(self.net.dtype))
        return self._weights[name]

    def embedded(self) -> str:
        return self.net.Gather(self.weight("words", _VOCABULARY, self.width, deviation=1), self.ids)

    def linear(self, x: str, name: str, rows: int, columns: int, *, bias: bool = False) -> str:
        x = self.net.MatMul(x, self.weight(name, rows, columns, deviation=rows**-0.5))
        return self.net.Add(x, self.weight(f"{name} bias", columns, deviation=0.1)) if bias else x

    def heads(self, x: str, name: str, count: int, *, bias: bool = False) -> str:
        x = self.linear(x, name, self.width, count * self.head_size, bias=bias)
        x = self.net.Reshape(x, [0, 0, count, self.head_size])
        return self.net.Transpose(x, perm=[0, 2, 1, 3])

    def attended(self, q: str, k: str, v: str, mask: str) -> str:
        net = self.net
        x = net.attention(q, k, v, lambda s: net.Add(net.Mul(s, self.head_size**-0.5), mask))
        return net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, self.width])


def encoder(dtype: type, layers: int = 12, width: int = 768, heads: int = 12) -> onnx.ModelProto:
    """BERT-base's sizes by default."""
    b = _Builder(dtype, width, width // heads)
    net, x = b.net, b.embedded()
    mask = net.Mul(net.Sub(1.0, net.cast(net.unsqueeze(b.padding, 1, 2))), b.fill)

    def normalised(x: str) -> str:
        return net.LayerNormalization(x, np.ones(width, dtype), np.zeros(width, dtype))

    for _ in range(layers):
        attended = b.attended(*(b.heads(x, name, heads, bias=True) for name in "qkv"), mask)
        x = normalised(net.Add(b.linear(attended, "o", width, width, bias=True), x))
        hidden = net.Gelu(b.linear(x, "up", width, 4 * width, bias=True))
        x = normalised(net.Add(b.linear(hidden, "down", 4 * width, width, bias=True), x))
    return net.model(x)


def decoder(
    dtype: type, layers: int = 8, width: int = 4096, heads: int = 32, kv_heads: int = 8
) -> onnx.ModelProto:
    """Llama 3 8B's layers by default, with rotary positions, and no cache."""
    size, inner = width // heads, width * 7 // 2
    b = _Builder(dtype, width, size)
    net, x = b.net, b.embedded()
    positions = net.arange(b.ids, 1)
    causal = net.LessOrEqual(positions, net.unsqueeze(positions, 1))
    mask = net.Where(net.And(causal, net.cast(net.unsqueeze(b.padding, 1, 2), bool)), 0.0, b.fill)
    frequencies = np.tile(1e4 ** -np.linspace(0, 1, size // 2, endpoint=False, dtype=np.float32), 2)
    angles = net.Mul(net.unsqueeze(net.cast(positions, np.float32), 1), frequencies)
    cos, sin = net.cast(net.Cos(angles)), net.cast(net.Sin(angles))

    def rotated(x: str) -> str:
        low, high = net.Slice(x, [0], [size // 2], [3]), net.Slice(x, [size // 2], [size], [3])
        return net.Add(net.Mul(x, cos), net.Mul(net.Concat(net.Neg(high), low, axis=3), sin))

    def normalised(x: str) -> str:
        wide = net.cast(x, np.float32)
        mean = net.Add(net.ReduceMean(net.Pow(wide, np.float32(2)), [-1]), np.float32(1e-5))
        return net.Mul(net.cast(net.Div(wide, net.Sqrt(mean))), np.ones(width, dtype))

    for _ in range(layers):
        h = normalised(x)
        k, v = rotated(b.heads(h, "k", kv_heads)), b.heads(h, "v", kv_heads)
        k, v = (net.repeat_heads(y, kv_heads, heads // kv_heads) for y in (k, v))
        attended = b.attended(rotated(b.heads(h, "q", heads)), k, v, mask)
        x = net.Add(x, b.linear(attended, "o", width, width))
        h = normalised(x)
        gate = b.linear(h, "gate", width, inner)
        gated = net.Mul(net.Mul(gate, net.Sigmoid(gate)), b.linear(h, "up", width, inner))
        x = net.Add(x, b.linear(gated, "down", inner, width))
    return net.model(normalised(x))


def generator(
    dtype: type, layers: int = 8, width: int = 4096, heads: int = 32, kv_heads: int = 8
) -> onnx.ModelProto:
    """The same layers with a cache, in the ops that ONNX Runtime GenAI's builder writes. The
    outputs are the logits, and then each layer's present key and value."""
    size, inner = width // heads, width * 7 // 2
    b = _Builder(dtype, width, size, "total")
    net, x, ones = b.net, b.embedded(), np.ones(width, dtype)
    shared = *counts_of(net, b.padding), *map(net.weight, tables(16384, size, dtype))

    def added(x: str, y: str) -> tuple[str, str]:
        normed, _, _, total = net.SkipSimplifiedLayerNormalization(x, y, ones, domain=MS, outputs=4)
        net.graph.node[-1].output[1:3] = "", ""
        return total, normed

    h, presents = net.SimplifiedLayerNormalization(x, ones), []
    for layer in range(layers):
        shape = ["batch", kv_heads, "past", size]
        pasts = [net.input(f"past_key_values.{layer}.{kind}", shape) for kind in ("key", "value")]
        packed = b.linear(h, "qkv", width, (heads + 2 * kv_heads) * size)
        attended, *own = net.GroupQueryAttention(
            *(packed, None, None, *pasts, *shared),
            **{"domain": MS, "outputs": 3, "num_heads": heads, "kv_num_heads": kv_heads},
            do_rotary=1,
        )
        presents += own
        x, h = added(x, b.linear(attended, "o", width, width))
        gate = b.linear(h, "gate", width, inner)
        gated = net.Mul(net.Mul(gate, net.Sigmoid(gate)), b.linear(h, "up", width, inner))
        x, h = added(x, b.linear(gated, "down", inner, width))
    return net.model(b.linear(h, "logits", width, _VOCABULARY), *presents)
