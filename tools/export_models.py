"""Exports tiny random-weight transformers into models/exports, with PyTorch's two exporters.

    python -m tools.export_models [NAME_OR_GLOB ...]

A name reads FAMILY.EXPORTER.ATTENTION[.past][.fp16].tfN, where N is the major version of
transformers that it needs. So run this once beside transformers 4 and once beside 5. It also needs
torch and onnxscript.
"""

from __future__ import annotations

import argparse
import fnmatch
import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers

from models import exported

HEADS, WIDTH, LAYERS = 4, 32, 2
BASE = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
TEXT = BASE | {"vocab_size": 64, "intermediate_size": 32, "max_position_embeddings": 128}
TEXT |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
LOCAL = GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
IMAGE = BASE | {"intermediate_size": 32, "image_size": 32, "patch_size": 8}
TWO_SIDED = {"vocab_size": 64, "d_model": WIDTH, "decoder_start_token_id": 0, "pad_token_id": 1}
BART = TWO_SIDED | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", HEADS), ("ffn_dim", 32))
}

# Each family's kind of input, and its configuration.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "albert": ("text", TEXT | {"embedding_size": 16}),
    "bart": ("seq2seq", BART | {"max_position_embeddings": 128}),
    "beit": ("image", IMAGE | {"use_relative_position_bias": True}),
    "bert": ("text", TEXT),
    "bloom": ("causal", TEXT),
    "codegen": ("causal", TEXT | {"rotary_dim": 4, "n_ctx": 128}),
    "deberta": ("text", TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "falcon": ("causal", TEXT),
    "gemma2": ("causal", LOCAL | {"attn_logit_softcapping": 5.0}),
    "gpt2": ("causal", TEXT),
    "gpt_bigcode": ("causal", TEXT),
    "gpt_neo": (
        "causal",
        TEXT
        | {"attention_types": [[["global", "local"], 1]], "window_size": 4, "num_layers": LAYERS},
    ),
    "gpt_oss": ("causal", LOCAL | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "gptj": ("causal", TEXT | {"rotary_dim": 4}),
    "llama": ("causal", GROUPED),
    "mistral": ("causal", GROUPED | {"sliding_window": 4}),
    "modernbert": ("text", TEXT | {"local_attention": 6, "cls_token_id": 0, "sep_token_id": 2}),
    "mpnet": ("text", TEXT),
    "mpt": ("causal", BASE | {"vocab_size": 64, "max_seq_len": 128}),
    "opt": ("causal", TEXT | {"ffn_dim": 32, "word_embed_proj_dim": WIDTH}),
    "openai-gpt": ("text", TEXT),
    "qwen3": ("causal", GROUPED),
    "squeezebert": ("text", TEXT | {"embedding_size": WIDTH}),
    "swinv2": (
        "image",
        {
            "image_size": 32,
            "embed_dim": WIDTH,
            "depths": [2],
            "num_heads": [HEADS],
            "window_size": 4,
        },
    ),
    "t5": ("seq2seq", TWO_SIDED | {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": HEADS}),
    "vit": ("image", IMAGE),
    "xglm": ("causal", TEXT | {"ffn_dim": 32}),
    "xlm": ("text", TEXT),
    "xlnet": (
        "text",
        {"vocab_size": 64, "d_inner": 32, "d_model": WIDTH, "n_head": HEADS, "n_layer": LAYERS},
    ),
}

NAMES = [
    "albert.torchscript.sdpa.tf4",
    "bart.torchscript.eager.tf4",
    "beit.torchscript.sdpa.tf4",
    "bert.torchscript.eager.fp16.tf4",
    "bloom.torchscript.eager.past.tf4",
    "codegen.torchscript.eager.tf4",
    "deberta.torchscript.eager.tf4",
    "falcon.torchscript.eager.tf4",
    "gpt2.torchscript.eager.past.tf4",
    "gpt_bigcode.torchscript.eager.tf4",
    "gpt_neo.torchscript.eager.tf4",
    "gptj.torchscript.eager.past.tf4",
    "llama.torchscript.sdpa.past.tf4",
    "mistral.torchscript.eager.tf4",
    "modernbert.torchscript.eager.tf4",
    "mpnet.torchscript.eager.tf4",
    "mpt.torchscript.eager.tf4",
    "openai-gpt.torchscript.eager.tf4",
    "opt.torchscript.eager.tf4",
    "squeezebert.torchscript.eager.tf4",
    "swinv2.torchscript.eager.tf4",
    "t5.torchscript.eager.tf4",
    "xglm.torchscript.eager.tf4",
    "xlm.torchscript.eager.tf4",
    "xlnet.torchscript.eager.tf4",
    "bert.dynamo.sdpa.tf5",
    "bert.dynamo23.sdpa.tf5",
    "gemma2.dynamo.eager.tf5",
    "gpt_neo.dynamo.eager.tf5",
    "gpt_oss.dynamo.eager.tf5",
    "llama.dynamo.sdpa.fp16.tf5",
    "llama.dynamo.sdpa.tf5",
    "llama.dynamo23.sdpa.past.tf5",
    "mistral.dynamo.sdpa.past.tf5",
    "modernbert.dynamo.sdpa.tf5",
    "qwen3.dynamo.eager.past.tf5",
    "t5.dynamo.eager.tf5",
    "vit.dynamo.sdpa.tf5",
    "xglm.dynamo.eager.tf5",
]


class Positional(torch.nn.Module):
    """Takes and returns plain tensors."""

    def __init__(self, model: Any, kind: str, names: list[str]) -> None:
        super().__init__()
        self.model, self.kind, self.names = model, kind, names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named: dict[str, Any] = dict(zip(self.names, tensors, strict=True))
        if "past.0.key" not in named:
            caching = {"use_cache": False} if self.kind in ("causal", "seq2seq") else {}
            return (self.model(**named, **caching)[0],)
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            cache.update(named.pop(f"past.{layer}.key"), named.pop(f"past.{layer}.value"), layer)
        hidden = self.model(**named, past_key_values=cache, use_cache=True)[0]
        return hidden, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def example_inputs(
    kind: str, kv_heads: int, past: int
) -> dict[str, tuple[torch.Tensor, dict[int, str]]]:
    """Each with its dynamic axes."""
    if kind == "image":
        return {"pixel_values": (torch.randn(2, 3, 32, 32), {0: "batch"})}
    mask = torch.ones(2, past + 9, dtype=torch.int64)
    mask[1, -2:] = 0
    inputs = {
        "input_ids": (torch.randint(3, 64, (2, 9)), {0: "batch", 1: "sequence"}),
        "attention_mask": (mask, {0: "batch", 1: "total" if past else "sequence"}),
    }
    if kind == "seq2seq":
        inputs["decoder_input_ids"] = (torch.randint(3, 64, (2, 6)), {0: "batch", 1: "target"})
    for layer in range(LAYERS if past else 0):
        for part in ("key", "value"):
            tensor = torch.randn(2, kv_heads, past, WIDTH // HEADS)
            inputs[f"past.{layer}.{part}"] = (tensor, {0: "batch", 2: "past"})
    return inputs


def build(family: str, attention: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][1])
    options = (
        {"experts_implementation": "batched_mm"}
        if "num_local_experts" in FAMILIES[family][1]
        else {}
    )
    model = transformers.AutoModel.from_config(config, attn_implementation=attention, **options)
    with torch.no_grad():
        for weight in model.parameters():  # large enough that attention is far from uniform
            weight.add_(0.2 * torch.randn_like(weight))
    return model.eval()


def export(name: str, path: Path) -> None:
    family, exporter, attention, *flags = name.split(".")
    (kind, config), model = FAMILIES[family], build(family, attention)
    inputs = example_inputs(kind, config.get("num_key_value_heads", HEADS), 5 * ("past" in flags))
    module = Positional(model.half() if "fp16" in flags else model, kind, list(inputs)).eval()
    axes = {key: dynamic for key, (_, dynamic) in inputs.items()}
    if exporter == "torchscript":
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    else:
        opset = int(exporter.removeprefix("dynamo") or 20)
        options = {"opset_version": opset, "dynamic_shapes": (tuple(axes.values()),)}
    tensors = tuple(tensor for tensor, _ in inputs.values())
    torch.onnx.export(module, tensors, path, input_names=list(inputs), verbose=False, **options)


def broadcast_masks_instead_of_vmap() -> None:
    """Late releases of transformers 4 build masks with vmap, which tracing cannot follow."""
    import contextlib

    from transformers import masking_utils

    def broadcast(function: Any, **_: Any) -> Any:
        def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
            full = function(b[:, None, None, None], h[:, None, None], q[:, None], k)
            return full.expand(*(axis.shape[0] for axis in (b, h, q, k)))

        return mask

    masking_utils._vmap_for_bhqkv = broadcast
    masking_utils.TransformGetItemToIndex = contextlib.nullcontext


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"])
    patterns, major = parser.parse_args().patterns, transformers.__version__.split(".")[0]
    if major == "4":
        broadcast_masks_instead_of_vmap()
    for name in NAMES:
        if name.endswith(f"tf{major}") and any(fnmatch.fnmatch(name, p) for p in patterns):
            with tempfile.TemporaryDirectory() as folder:
                export(name, path := Path(folder, "model.onnx"))
                exported.store(name, onnx.load(path))
            print(name, flush=True)


if __name__ == "__main__":
    main()
