"""Fuses published, full-size models, and checks that they decode to the same tokens and audio.

python -m tools.check_published
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fusion_pass
from tools import published

Feed = dict[str, np.ndarray]
Opener = Callable[[Path], Any]
STEPS = 40


def fused_session(path: Path) -> Any:
    result = fusion_pass.fuse(path)
    report = result.report
    print(f"  {path.name}: fused {report.fused} of {len(report.sites)}. {report.verification}")
    if report.fused != len(report.sites) or report.verification.error is None:
        sys.exit(str(report))
    return fusion_pass.ort_session(result.model)


def call(session: Any, feed: Feed) -> Feed:
    wanted = {value.name: feed[value.name] for value in session.get_inputs()}
    return dict(
        zip((v.name for v in session.get_outputs()), session.run(None, wanted), strict=True)
    )


def tokenised(folder: Path, texts: list[str], *, left: bool) -> tuple[np.ndarray, np.ndarray]:
    rows = [published.token_ids(folder / "tokenizer.json", text) for text in texts]
    pads = [(max(map(len, rows)) - len(row), 0)[:: 1 if left else -1] for row in rows]
    ids, mask = (
        [np.pad(f(row), pad) for row, pad in zip(rows, pads, strict=True)]
        for f in (np.array, np.ones_like)
    )
    return np.array(ids), np.array(mask)


def greedy(decoder: Any, ids: np.ndarray, mask: np.ndarray, context: Feed) -> np.ndarray:
    """Decodes with a cache, which starts empty."""
    feed, tokens = dict(context), []
    for value in decoder.get_inputs():
        if value.name.startswith("past"):
            feed[value.name] = np.zeros((len(ids), value.shape[1], 0, value.shape[3]), np.float32)
    for step in range(STEPS):
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :]
        feed |= {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        feed |= {"cache_position": positions[0], "use_cache_branch": np.array([step > 0])}
        outputs = call(decoder, feed)
        for name, tensor in outputs.items():
            if name.startswith("present") and (step == 0 or "encoder" not in name):
                feed[name.replace("present", "past_key_values")] = tensor
        ids = outputs["logits"][:, -1:].argmax(axis=-1)
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        tokens.append(ids)
    return np.concatenate(tokens, axis=1)


def distilgpt2(open_session: Opener) -> np.ndarray:
    folder = published.export("distilgpt2")
    texts = ["The history of the steam engine begins with", "My cat"]
    return greedy(open_session(folder / "model.onnx"), *tokenised(folder, texts, left=True), {})


def two_sided(folder: Path, open_session: Opener, feed: Feed, start: np.ndarray) -> np.ndarray:
    hidden = call(open_session(folder / "encoder_model.onnx"), feed)["last_hidden_state"]
    context = {
        "encoder_hidden_states": hidden,
        "encoder_attention_mask": feed.get("attention_mask"),
    }
    return greedy(
        open_session(folder / "decoder_model_merged.onnx"), start, np.ones_like(start), context
    )


def t5_small(open_session: Opener) -> np.ndarray:
    folder = published.export("t5-small")
    texts = [
        "translate English to German: The house is wonderful, and the garden is even better.",
        "translate English to French: Good morning.",
    ]
    ids, mask = tokenised(folder, texts, left=False)
    return two_sided(
        folder, open_session, {"input_ids": ids, "attention_mask": mask}, np.zeros((2, 1), np.int64)
    )


def speech() -> Feed:
    """With its noise turned off, so that it repeats."""
    phonemes = np.random.default_rng(0).integers(14, 60, (1, 60))
    return {
        "input": phonemes,
        "input_lengths": np.array([60]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def whisper_tiny(open_session: Opener) -> np.ndarray:
    features = np.random.default_rng(0).normal(0, 0.4, (1, 80, 3000)).astype(np.float32)
    start = np.array([[50258, 50259, 50359, 50363]])  # transcribe English, without timestamps
    return two_sided(
        published.export("whisper-tiny"), open_session, {"input_features": features}, start
    )


def main() -> None:
    print("MiniLM")
    for file in ("onnx/model.onnx", "onnx/model_quantized.onnx"):
        fused_session(published.minilm(file))
    for decode in (distilgpt2, t5_small, whisper_tiny):
        print(decode.__name__)
        before, after = decode(fusion_pass.ort_session), decode(fused_session)
        if not np.array_equal(before, after):
            sys.exit(f"the tokens differ:\n{before}\n{after}")
        print(f"  the same {before.size} tokens, {len(np.unique(before))} of them distinct")
    print("Piper")
    result = fusion_pass.fuse(published.piper())
    before, after = (
        call(fusion_pass.ort_session(m), speech()) for m in (published.piper(), result.model)
    )
    if not np.array_equal(before["output"], after["output"]):
        sys.exit("the audio differs")
    print(f"  the same {before['output'].size} samples; {result.report.sites[0].reason}")


if __name__ == "__main__":
    main()
