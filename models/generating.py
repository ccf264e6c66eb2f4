"""Small decoders with a KV cache, in the forms that generation uses."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

from models.net import Net

MS = "com.microsoft"


def tables(rows: int, features: int, dtype: Any = np.float32) -> list[np.ndarray]:
    """The cosines and the sines, with a column for each pair of features."""
    angles = np.arange(rows)[:, None] * 10000 ** -np.linspace(0, 1, features // 2, endpoint=False)
    return [np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]


def counts_of(net: Net, mask: str) -> tuple[str, str]:
    """GroupQueryAttention's last positions and total length, as GenAI's builder works them out."""
    last = net.cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), 1), np.int32)
    return last, net.cast(net.size(mask, 1), np.int32)


def grouped_node(
    heads: int = 4,
    kv_heads: int = 2,
    size: int = 16,
    *,
    packed: bool = False,
    rotated: int = 0,
    table_rows: int = 256,
    dtype: Any = np.float32,
    cache: Any = None,
    more: dict[int, Any] | None = None,
    masked: bool = False,
    **attributes: Any,
) -> onnx.ModelProto:
    """One GroupQueryAttention. `more` has inputs by their places: a constant, None to leave one
    out, or the arguments of `Net.input`. If `masked`, the total length is that of a mask."""
    net = Net(21, dtype)
    counts = {"q": heads + 2 * kv_heads} if packed else {"q": heads, "k": kv_heads, "v": kv_heads}
    inputs: dict[int, Any] = {
        i: (x, ["batch", "new", n * size]) for i, (x, n) in enumerate(counts.items())
    }
    for index, name in ((3, "past_key"), (4, "past_value")):
        inputs[index] = name, ["batch", kv_heads, "past", size], cache
    inputs |= {5: ("last", ["batch"], np.int32), 6: ("total", [], np.int32)}
    if masked:
        inputs[6] = net.cast(net.size(net.input("mask", ["batch", "total"], np.int64), 1), np.int32)
    if rotated:
        inputs[7], inputs[8] = tables(table_rows, rotated, dtype)
    inputs |= more or {}
    given = [inputs.get(index) for index in range(max(inputs) + 1)]
    outputs = net.GroupQueryAttention(
        *(net.input(*x) if isinstance(x, tuple) else x for x in given),
        **{"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": int(rotated > 0)},
        **{"domain": MS, "outputs": 3, **attributes},
    )
    model = net.model(*outputs)
    for output in model.graph.output[1:]:
        output.type.tensor_type.elem_type = net.code(cache)
    return model


def genai_decoder(layers: int = 2, vocabulary: int = 64) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """A random model in the form that ONNX Runtime GenAI runs, and its configuration."""
    heads, kv_heads, size, width, context = 4, 2, 16, 64, 128
    net, rng = Net(21), np.random.default_rng(0)

    def weight(rows: int, columns: int) -> np.ndarray:
        return (2 * rng.standard_normal((rows, columns)) / rows**0.5).astype(np.float32)

    def name(value: str, wanted: str, shape: list[Any]) -> onnx.ValueInfoProto:
        for node in net.graph.node:
            node.output[:] = [wanted if x == value else x for x in node.output]
        return helper.make_tensor_value_info(wanted, net.code(), shape)

    x = net.Gather(
        4 * weight(vocabulary, width), net.input("input_ids", ["batch", "new"], np.int64)
    )
    mask = net.input("attention_mask", ["batch", "total"], np.int64)
    (last, total), rotary = counts_of(net, mask), [*map(net.weight, tables(context, size))]
    outputs = []
    for layer in range(layers):
        names = [f"{layer}.{kind}" for kind in ("key", "value")]
        pasts = [
            net.input(f"past_key_values.{n}", ["batch", kv_heads, "past", size]) for n in names
        ]
        normed = net.LayerNormalization(x, np.ones(width, np.float32))
        packed = net.MatMul(normed, weight(width, (heads + 2 * kv_heads) * size))
        mixed, *presents = net.GroupQueryAttention(
            *(packed, None, None, *pasts, last, total, *rotary),
            **{"domain": MS, "outputs": 3, "num_heads": heads, "kv_num_heads": kv_heads},
            do_rotary=1,
        )
        shape = ["batch", kv_heads, "total", size]
        outputs += [name(v, f"present.{n}", shape) for v, n in zip(presents, names, strict=True)]
        x = net.Add(x, net.MatMul(mixed, weight(heads * size, width)))
    logits = name(net.MatMul(x, weight(width, vocabulary)), "logits", ["batch", "new", vocabulary])
    model = net.model()
    model.graph.output.extend([logits, *outputs])
    sizes = {"head_size": size, "hidden_size": width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    tokens = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0, "vocab_size": vocabulary}
    decoder = {"filename": "model.onnx", "session_options": {"provider_options": []}, **sizes}
    return model, {
        "model": {"type": "llama", "context_length": context, "decoder": decoder, **tokens},
        "search": {"max_length": context, "past_present_share_buffer": True},
    }
