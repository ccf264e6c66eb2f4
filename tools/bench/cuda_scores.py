"""Long causal rows on CUDA, in the modes fp32 and int8, with random and with trained Q and K.

The softmax is slower where a row's scores rise from one tile to the next, and random ones do not.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusion_pass
from tools import published
from tools.bench.accuracy import paragraphs
from tools.bench.cuda_timing import Session, medians, on_device
from tools.bench.rows import Data, Row, plain_graph
from tools.bench.tables import print_table

_MODEL, _LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", (1, 10, 19, 28)
_ROW = Row("trained", 4, 16, 16, 8192, 8192, 128, causal=True)
_LONG = Row("long", 1, 32, 8, 16384, 16384, 128, causal=True)


def trained() -> np.ndarray:
    """Q and K of the first head of some layers, as [2, layers, heads, tokens, features]."""
    if not (path := published.EXPORTS / "trained-scores.npy").exists():
        import transformers

        found = []

        def attend(module, query, key, *arguments, **options):
            found.append(torch.stack([query[0, :1], key[0, :1]]).half().numpy())
            return transformers.AttentionInterface()["sdpa"](
                module, query, key, *arguments, **options
            )

        transformers.AttentionInterface.register("captured", attend)
        options = {"attn_implementation": "captured", "dtype": torch.float32}
        tokens = transformers.AutoTokenizer.from_pretrained(_MODEL).encode(
            "\n\n".join(paragraphs())
        )
        with torch.no_grad():
            transformers.AutoModel.from_pretrained(_MODEL, **options)(
                torch.tensor([tokens[: _ROW.keys]])
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.stack([found[layer] for layer in _LAYERS], axis=1))
    return np.load(path)


def cells(row: Row, rounds: int, *, is_trained: bool) -> list[str]:
    model = plain_graph(Data(replace(row, batch=1, queries=2, keys=2), dtype=np.float16))
    normal = partial(torch.randn, dtype=torch.float16, device="cuda")
    q = normal(row.batch, row.heads, row.queries, row.size)
    k, v = normal(2, row.batch, row.kv_heads, row.keys, row.size)
    if (
        is_trained
    ):  # a batch entry has one layer's head; a wider head repeats them, for the same scores
        copies = row.size // 64
        q, k = (on_device(np.tile(x, (1, row.heads, 1, copies))) for x in trained())
        q *= copies**-0.5
    torch.cuda.synchronize()
    outputs, runs = [torch.empty_like(q) for _ in range(2)], []
    for mode, output in zip(("fp32", "int8"), outputs, strict=True):
        fused = fusion_pass.fuse(model, softmax_precision=mode, verify=False).model
        runs.append(Session(fused).bound({"q": q, "k": k, "v": v}, [output]))
    attend = torch.nn.functional.scaled_dot_product_attention
    runs.append(peer := partial(attend, q, k, v, is_causal=True, enable_gqa=row.group > 1))
    only = {peer: partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)}
    ours, rounded, theirs = (x.device for x in medians(runs, rounds, only))
    want = peer().float()
    errors = [float((x.float() - want).norm() / want.norm()) for x in outputs]
    assert errors[0] < 2e-3
    return [
        *("Trained" if is_trained else "Random", row.sizes),
        *(f"{x * 1e6:.0f}" for x in (ours, rounded, theirs)),
        *(f"{theirs / ours:.2f}×", f"{ours / rounded:.2f}×", f"{errors[1]:.1e}"),
    ]


def report(rounds: int) -> None:
    print(f"{torch.cuda.get_device_name()}. Times are in µs on the device.\n")
    headings = ["Q and K", "B, H, KV heads, Sq, Sk, D", "fp32", "int8", "cuDNN"]
    headings += ["cuDNN ÷ fp32", "fp32 ÷ int8", "int8's error"]
    cases = (_LONG, False), *product((_ROW, replace(_ROW, size=64)), (False, True))
    print_table(headings, (cells(row, rounds, is_trained=flag) for row, flag in cases))
