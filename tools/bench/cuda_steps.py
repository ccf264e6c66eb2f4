"""Decoding with the cache in place in the CUDA provider, beside GroupQueryAttention."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle
from statistics import geometric_mean

import numpy as np
import onnx
import torch

import fusion_pass
from fusion_pass.verify.compare import difference
from models.full_sized import generator
from models.generating import grouped_node
from tools.bench.cuda_timing import Run, Seconds, Session, medians, on_device, stream
from tools.bench.steps import INT8, ROWS
from tools.bench.tables import print_table

_COLD = 200 << 20  # so many bytes of caches take turns, so that each comes from memory
_HEADINGS = ["Original", "Fused", "Ratio", "By the wall clock"]


def _normal(*shape: int) -> torch.Tensor:
    with torch.cuda.stream(stream()):
        return torch.randn(shape, dtype=torch.float16, device="cuda")


def _both(model: onnx.ModelProto) -> list[onnx.ModelProto]:
    result = fusion_pass.fuse(model, verify=False)
    assert all(site.fused for site in result.report.sites)
    return [model, result.model]


def _compare(runs: list[Run], outputs: list[torch.Tensor], rounds: int) -> list[Seconds]:
    seconds = medians(runs, rounds, {})
    want, got = (x.cpu().numpy() for x in outputs)
    assert difference(got, want) < 3e-2
    return seconds


def _cells(theirs: Seconds, ours: Seconds) -> list[str]:
    times = (f"{x.device * 1e6:.1f}" for x in (theirs, ours))
    return [*times, f"{theirs.device / ours.device:.2f}×", f"{theirs.wall / ours.wall:.2f}×"]


def _step(row: tuple[int, ...], rounds: int, *, int8: bool = False) -> list[Seconds]:
    batch, heads, kv_heads, size, past = row
    form = {"dtype": np.float16, "masked": True, "packed": True, **(INT8 if int8 else {})}
    model = grouped_node(heads, kv_heads, size, rotated=size, table_rows=past + 1, **form)
    feed = {
        "q": _normal(batch, 1, (heads + 2 * kv_heads) * size),
        "last": on_device(np.full(batch, past, np.int32)),
        "mask": on_device(np.ones((batch, past + 1), np.int64)),
    }
    cache = _normal(2, batch, kv_heads, past + 1, size)
    cache = (30 * cache).clamp(-128, 127).to(torch.int8) if int8 else cache
    caches = [cache.clone() for _ in range(max(1, _COLD // cache.nbytes))]
    outputs, runs = [_normal(batch, 1, heads * size) for _ in range(2)], []
    for session, output in zip(map(Session, _both(model)), outputs, strict=True):
        turns = cycle(
            [
                session.bound(feed | {"past_key": k, "past_value": v}, [output, k, v])
                for k, v in caches
            ]
        )
        runs.append(lambda turns=turns: next(turns)())
    return _compare(runs, outputs, rounds)


def _decoder(rounds: int) -> Iterator[list[str]]:
    models = _both(generator(np.float16))
    names = [x.name for x in models[0].graph.input if x.name.startswith("past")]
    caches = {name: _normal(1, 8, 8192, 128) for name in names}
    sessions = [Session(model) for model in models]
    for context in (128, 8192):
        feed = {
            "input_ids": on_device(np.array([[7]])),
            "attention_mask": on_device(np.ones((1, context), np.int64)),
        }
        outputs = [_normal(1, 1, 1000) for _ in sessions]
        runs = [
            session.bound(feed | caches, [output, *caches.values()])
            for session, output in zip(sessions, outputs, strict=True)
        ]
        yield [f"{context:,}", *_cells(*_compare(runs, outputs, rounds))]


def report(rounds: int, only: list[str]) -> None:
    print(f"{torch.cuda.get_device_name()}. Times are in µs.\n")
    first, label = "B, H/KV heads × D, past", "{}, {}/{} × {}, {}".format
    if not only or "step" in only:
        results = [_step(row, rounds) for row in ROWS]
        rows = ([label(*row), *_cells(*x)] for row, x in zip(ROWS, results, strict=True))
        print_table([first, *_HEADINGS], rows)
        for clock in ("device", "wall"):
            mean = geometric_mean(getattr(a, clock) / getattr(b, clock) for a, b in results)
            print(f"Geometric mean by the {clock} clock: {mean:.2f}×\n")
    if not only or "decoder" in only:
        print_table(["Tokens of context", *_HEADINGS], _decoder(rounds))
    if not only or "int8" in only:
        rows = ([label(*row), *_cells(*_step(row, rounds, int8=True))] for row in ROWS[:2])
        print_table([f"{first}, in int8", *_HEADINGS], rows)
