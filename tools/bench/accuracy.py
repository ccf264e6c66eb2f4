"""What each precision mode does to real models' outputs, on the prose of Python's own manual."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import fusion_pass
from tools import published
from tools.bench.turns import medians
from tools.bench.whole import Feed, runner

HEADINGS = ["MiniLM, least cosine", "SmolLM2, perplexity", "Whisper's encoder"]
_TEXTS, _TOKENS, _WINDOWS = 48, 1024, 4


def paragraphs() -> list[str]:
    found = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    return [*dict.fromkeys(x for x in found if re.fullmatch(r"[A-Z][^=>*|]{40,1500}\.", x))]


def cells(mode: str, threads: int, rounds: int) -> list[str]:
    cosine = (_embeddings(mode) * _embeddings(None)).sum(axis=1).min()
    change = _perplexity(mode) / _perplexity(None) - 1
    return [f"{cosine:.6f}", f"{change:+.3%}", f"{_whispers_gain(mode, threads, rounds):.2f}×"]


def _outputs(path: Path, mode: str | None, feeds: list[Feed]) -> Iterator[np.ndarray]:
    """With no mode, the original's."""
    model = fusion_pass.fuse(path, softmax_precision=mode, verify=False).model if mode else path
    session = fusion_pass.ort_session(model)
    return (session.run(None, feed)[0][0] for feed in feeds)


@cache
def _embeddings(mode: str | None) -> np.ndarray:
    """Of the longest paragraphs, since short ones are computed in floats in every mode."""
    texts = sorted(paragraphs(), key=len)[-_TEXTS:]
    ids = [np.array([published.token_ids(published.minilm("tokenizer.json"), x)]) for x in texts]
    feeds = [{"input_ids": x, "attention_mask": x * 0 + 1, "token_type_ids": x * 0} for x in ids]
    means = np.array([x.mean(axis=0) for x in _outputs(published.minilm(), mode, feeds)], float)
    return means / np.linalg.norm(means, axis=1, keepdims=True)


@cache
def _perplexity(mode: str | None) -> float:
    folder = published.export("SmolLM2-135M-Instruct")
    ids = published.token_ids(folder / "tokenizer.json", "\n\n".join(paragraphs()[:200]))
    windows = np.reshape(ids[: _WINDOWS * _TOKENS], (_WINDOWS, 1, _TOKENS))
    names = (f"past_key_values.{layer}.{part}" for layer in range(30) for part in ("key", "value"))
    rest = dict.fromkeys(names, np.zeros((1, 3, 0, 64), np.float32))
    rest |= {"attention_mask": windows[0] * 0 + 1, "position_ids": np.arange(_TOKENS)[None]}
    feeds, losses = [{"input_ids": x} | rest for x in windows], []
    for window, logits in zip(windows, _outputs(folder / "model.onnx", mode, feeds), strict=True):
        shifted = logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
        chosen = shifted[np.arange(_TOKENS - 1), window[0, 1:]]
        losses.append(np.log(np.exp(shifted).sum(axis=1)) - chosen)
    return float(np.exp(np.mean(losses, dtype=float)))


def _whispers_gain(mode: str, threads: int, rounds: int) -> float:
    source = published.export("whisper-tiny") / "encoder_model.onnx"
    feed = {"input_features": np.random.default_rng(0).standard_normal((1, 80, 3000), "f") / 2}
    with tempfile.TemporaryDirectory() as folder:
        result = fusion_pass.fuse(source, softmax_precision=mode, verify=False)
        result.save(fused := Path(folder, "fused.onnx"))
        calls = [partial(runner("", path, threads), feed) for path in (source, fused)]
    before, after = medians([[call] for call in calls], rounds)
    return before / after
