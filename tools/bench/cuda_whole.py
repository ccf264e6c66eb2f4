"""Times whole models in ONNX Runtime's CUDA provider, as they were and for each target."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch

import fusion_pass
from fusion_pass.verify.compare import difference
from models.full_sized import decoder, encoder
from tools.bench.cuda_timing import Session, medians, on_device
from tools.bench.tables import milliseconds, print_table
from tools.bench.variants import TARGETS, conversions

# Each has its builder, its width, its types, and its inputs' batches and lengths.
_MODELS = {
    "encoder": (encoder, 768, (np.float16, np.float32), [(32, 512), (1, 16)]),
    "decoder": (decoder, 4096, (np.float16,), [(1, 4096)]),
}


def _padded_feed(batch: int, length: int) -> dict[str, torch.Tensor]:
    lengths = np.linspace(length, length / 8, batch).round()
    return {
        "input_ids": on_device(np.random.default_rng(0).integers(0, 1000, (batch, length))),
        "attention_mask": on_device((np.arange(length) < lengths[:, None]).astype(np.int64)),
    }


def _rows(name: str, rounds: int) -> Iterator[list[str]]:
    build, width, dtypes, shapes = _MODELS[name]
    for dtype in dtypes:
        source = build(dtype)
        packed = fusion_pass.fuse(source, verify=False, unspecified_padding=True).model
        sessions = [Session(model) for model in chain(conversions(source, "fp16"), [packed])]
        for batch, length in shapes:
            feed = _padded_feed(batch, length)
            outputs = [on_device(np.zeros((batch, length, width), dtype)) for _ in sessions]
            runs = [own.bound(feed, [out]) for own, out in zip(sessions, outputs, strict=True)]
            before, *others = (seconds.wall for seconds in medians(runs, rounds, {}))
            want, *results = (x[feed["attention_mask"].bool()].cpu().numpy() for x in outputs)
            error = max(difference(got, want) for got in results)
            yield [
                name,
                np.dtype(dtype).name,
                f"{batch}×{length}" + ", padded" * (batch > 1),
                milliseconds(before),
                *(f"{before / after:.2f}×" for after in others),
                f"{error:.0e}",
            ]


def report(rounds: int, only: list[str]) -> None:
    print(f"{torch.cuda.get_device_name()}. Times are in ms, by the wall clock.\n")
    headings = ["Model", "Type", "Inputs", "Original", *TARGETS, "native, packed", "Difference"]
    names = [name for name in _MODELS if not only or name in only]
    print_table(headings, (row for name in names for row in _rows(name, rounds)))
