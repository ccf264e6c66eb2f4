"""What each precision mode does to real models' outputs."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import fusion_pass
from tools import published
from tools.bench.whole import Feed, prompt, sentences

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the "
    "weather in a ledger that nobody else would read. Ships passed far out, their crews unaware "
    "of him. In the spring a letter came to say that the lamp would soon be lit by a machine."
)


class Accuracy:
    """MiniLM's unit-length sentence embedding, and distilgpt2's logits, on one paragraph."""

    def __init__(self) -> None:
        decoder = published.export("distilgpt2")
        ids = _ids(published.minilm("tokenizer.json"))
        self._encoder = published.minilm(), sentences(1, ids.size) | {"input_ids": ids}
        ids = _ids(decoder / "tokenizer.json")
        self._decoder = decoder / "model.onnx", prompt(ids.size, 0) | {"input_ids": ids}

    def cells(self, mode: str) -> list[str]:
        before, after = (
            x.mean(axis=1) / np.linalg.norm(x.mean(axis=1)) for x in _outputs(*self._encoder, mode)
        )
        embedding = np.abs(after - before).max()
        before, after = _outputs(*self._decoder, mode)
        same = (before.argmax(axis=-1) == after.argmax(axis=-1)).ravel()
        return [
            f"{embedding:.0e}",
            f"{np.abs(after - before).max():.0e}",
            f"{same.sum()} of {same.size}",
        ]


def _ids(path: Path) -> np.ndarray:
    return np.array([published.token_ids(path, TEXT)])


def _outputs(path: Path, feed: Feed, mode: str) -> list[np.ndarray]:
    fused = fusion_pass.fuse(path, softmax_precision=mode, verify=False).model
    return [fusion_pass.ort_session(model).run(None, feed)[0] for model in (path, fused)]
