"""MiniLM through sentence-transformers' own `encode`, which sorts the texts by length."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import fusion_pass
from fusion_pass.cli.timing import medians
from tools.bench.tables import milliseconds, print_table


def texts() -> list[str]:
    """64 passages of the licence, of 6 to 120 words."""
    words = (Path(__file__).parents[2] / "LICENSE").read_text("utf-8").split()
    rng = np.random.default_rng(0)
    starts, lengths = rng.integers(0, len(words) - 120, 64), rng.integers(6, 121, 64)
    return [" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True)]


def report(threads: int, rounds: int) -> None:
    from sentence_transformers import SentenceTransformer

    def opened(folder: Path) -> SentenceTransformer:
        options = fusion_pass.ort_options()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        settings = {"session_options": options}
        return SentenceTransformer(str(folder), backend="onnx", model_kwargs=settings)

    with tempfile.TemporaryDirectory() as scratch:
        source, fused, packed = folders = [
            Path(scratch, x) for x in ("Original", "Fused", "Packed")
        ]
        name = "sentence-transformers/all-MiniLM-L6-v2"
        SentenceTransformer(name, backend="onnx").save(str(source))
        fusion_pass.fuse(source).save(fused)
        fusion_pass.fuse(source, unspecified_padding=True).save(packed)
        entrants = [partial(opened(folder).encode, texts()) for folder in folders]
        seconds, outputs = medians(entrants, rounds), [entrant() for entrant in entrants]
    rows = (
        [x.name, milliseconds(own), f"{seconds[0] / own:.2f}×", f"{abs(y - outputs[0]).max():.0e}"]
        for x, own, y in zip(folders, seconds, outputs, strict=True)
    )
    print_table(["File", "ms", "Gain", "Difference"], rows)
