"""Masks and biases that the op takes as labels or as a table, beside their dense forms."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import fusion_pass
from fusion_pass.graph.view import Feed
from fusion_pass.verify.compare import difference
from models.net import MIN, Net
from tools import published
from tools.bench.memory import peak_megabytes
from tools.bench.tables import milliseconds, print_table
from tools.bench.turns import medians
from tools.bench.whole import runner

_ROW, _DOCUMENT, _HEADS = 4096, 256, 8
_LONG = 16384


def _documents(*, is_given: bool) -> onnx.ModelProto:
    """Causal attention within equal segment numbers. The mask may also be an input."""
    net = Net()
    q, k, v = (net.input(name, ["batch", _HEADS, "length", 64]) for name in "qkv")
    if is_given:
        keep = net.input("mask", ["batch", 1, "length", "length"], bool)
    else:
        ids = net.input("ids", ["batch", "length"], np.int64)
        same = net.Equal(net.unsqueeze(ids, 1, 3), net.unsqueeze(ids, 1, 2))
        keep = net.And(same, net.Less(net.distance(q, k), 1))
    return net.model(net.attention(q, k, v, lambda s: net.Where(keep, net.Mul(s, 0.125), MIN)))


def _medians(runs: list[tuple[Path, Feed]], threads: int, rounds: int) -> list[float]:
    calls = [partial(runner("", path, threads), feed) for path, feed in runs]
    assert all(difference(call(), calls[0]()) < 1e-3 for call in calls[1:])
    return medians([[call] for call in calls], rounds)


def _tokens(length: int) -> Feed:
    ids = np.random.default_rng(0).integers(5, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _rows(folder: Path, threads: int, rounds: int) -> Iterator[list[str]]:
    def fused(source: Path | onnx.ModelProto, name: str) -> Path:
        fusion_pass.fuse(source).save(folder / name)
        return folder / name

    rng, ids = np.random.default_rng(0), np.arange(_ROW)[None] // _DOCUMENT
    feed = {name: rng.standard_normal((1, _HEADS, _ROW, 64), np.float32) for name in "qkv"}
    mask = (ids == ids.T) & np.tri(_ROW, dtype=bool)
    onnx.save(_documents(is_given=False), source := folder / "documents.onnx")
    runs = [(path, feed | {"ids": ids}) for path in (source, fused(source, "labels.onnx"))]
    runs.append((fused(_documents(is_given=True), "dense.onnx"), feed | {"mask": mask[None, None]}))
    original, ours, dense = _medians(runs, threads, rounds)
    times = map(milliseconds, (original, dense, ours))
    yield [f"Documents of {_DOCUMENT} in {_ROW:,}", *times, f"{original / ours:.1f}×"]

    source = published.export("t5-small") / "encoder_model.onnx"
    t5 = fused(source, "t5.onnx")
    original, ours = _medians([(path, _tokens(2048)) for path in (source, t5)], threads, rounds)
    times = milliseconds(original), "-", milliseconds(ours)
    yield ["T5-small's encoder, 2,048", *times, f"{original / ours:.1f}×"]


def report(threads: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        headings = ["", "Original", "Fused, given a dense mask", "Fused", "Original ÷ fused"]
        print_table(headings, _rows(Path(folder), threads, rounds))
        job = {"feed": _tokens(_LONG), "threads": threads, "library": fusion_pass.library_path()}
        peak = peak_megabytes("ort", Path(folder, "t5.onnx"), **job)
        print(f"The fused T5 encoder runs {_LONG:,} tokens in {peak:.0f} MB.")
