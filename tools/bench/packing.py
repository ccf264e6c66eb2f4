"""Texts of mixed lengths: packed tokens beside the peers, and beside what a careful user does."""

from __future__ import annotations

import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import fusion_pass
from fusion_pass.graph.view import Feed
from tools import published
from tools.bench.tables import milliseconds, print_table
from tools.bench.turns import SETTLE
from tools.bench.whole import distance, runner

_MIXED = "16 of 16 to 512"
_LENGTHS = {
    _MIXED: np.geomspace(16, 512, 16).round(),
    "64 of 8 to 32": np.linspace(8, 32, 64).round(),
    "8 of 256": np.full(8, 256),
    "1 of 16": np.full(1, 16),
}
_WAYS = ("One batch", "Sorted, by 8", "One by one")  # of running the original
_ENTRANTS = (*_WAYS, "ORT optimiser", "OpenVINO", "Not packed", "Packed")
_LEAST_SECONDS = 3  # on each row with each set of sessions


@dataclass(frozen=True)
class Subject:
    name: str
    path: Callable[[], Path]
    optimiser: tuple[str, int, int] | None  # the model type, heads and width
    needs_flag: bool = True
    is_small: bool = False  # it gets every row, and several sets of sessions
    unquantised: Callable[[], Path] | None = None


def _exported(name: str, task: str | None = None) -> Callable[[], Path]:
    return lambda: published.export(name, task) / "model.onnx"


def _pooled() -> Path:
    """The sentence-transformers export, without its output of every token."""
    source = _exported("all-MiniLM-L6-v2")()
    if not (path := source.with_name("pooled.onnx")).exists():
        model = onnx.load(source)
        del model.graph.output[0]
        onnx.save(model, path)
    return path


def _subjects() -> list[Subject]:
    small, base = ("bert", 12, 384), ("bert", 12, 768)
    int8 = partial(published.minilm, "onnx/model_quantized.onnx")
    classifier = _exported("distilbert-base-uncased-finetuned-sst-2-english")
    return [
        Subject("MiniLM", published.minilm, small, is_small=True),
        Subject("MiniLM int8", int8, small, is_small=True, unquantised=published.minilm),
        Subject("MiniLM, pooled", _pooled, small, needs_flag=False),
        Subject("DistilBERT classifier", classifier, base, needs_flag=False),
        Subject("MPNet", _exported("all-mpnet-base-v2"), base),
        Subject("SmolLM2, no past", _exported("SmolLM2-135M-Instruct", "feature-extraction"), None),
    ]


def _texts(lengths: np.ndarray, names: list[str]) -> Feed:
    rng = np.random.default_rng(0)
    real = np.arange(lengths.max()) < rng.permutation(lengths)[:, None]
    ids = np.where(real, rng.integers(1000, 30000, real.shape), 1)
    known = {"input_ids": ids, "attention_mask": real, "token_type_ids": 0 * ids}
    known["position_ids"] = np.broadcast_to(np.arange(real.shape[1]), real.shape)
    return {name: known[name].astype(np.int64, order="C") for name in names}


def _sorted_batches(feed: Feed, size: int) -> list[Feed]:
    lengths = feed["attention_mask"].sum(axis=1)
    groups = np.array_split(np.argsort(lengths), -(-len(lengths) // size))
    return [{k: x[rows, : lengths[rows].max()].copy() for k, x in feed.items()} for rows in groups]


def _files(subject: Subject, folder: Path) -> dict[str, Path]:
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    source = subject.path()
    files = {"One batch": source, "OpenVINO": source}
    for name, packs in (("Not packed", False), ("Packed", True)):
        flag = packs and subject.needs_flag
        result = fusion_pass.fuse(source, unspecified_padding=flag, pack=packs, verify=packs)
        assert all(site.packed == packs for site in result.report.sites), result.report
        result.save(files.setdefault(name, folder / f"{name}.onnx"))
    if subject.optimiser:
        path = files["ORT optimiser"] = folder / "optimised.onnx"
        optimize_model(str(source), *subject.optimiser).save_model_to_file(str(path))
    return files


def _embeddings(output: np.ndarray, feed: Feed) -> np.ndarray:
    """Each text's unit vector, by mean pooling if the model has not pooled."""
    if output.ndim == 3:
        output = (output * feed["attention_mask"][..., None]).sum(axis=1)
    return output / np.linalg.norm(output.astype(np.float64), axis=1, keepdims=True)


def _agreement(subject: Subject, runners: dict, feed: Feed, threads: int) -> str:
    got, want = (_embeddings(runners[name](feed), feed) for name in ("Packed", "One batch"))
    if not subject.unquantised:
        return f"{1 - (got * want).sum(axis=1).min():.0e}"
    truth = _embeddings(runner("Original", subject.unquantised(), threads)(feed), feed)
    return f"{distance(got, truth):.3f} against {distance(want, truth):.3f}"


def _race(runners: dict, feed: Feed, rounds: int) -> Iterator[tuple[str, float]]:
    jobs = {name: (run, [feed]) for name, run in runners.items()}
    for name, size in zip(_WAYS[1:], (8, 1), strict=True):
        jobs[name] = runners["One batch"], _sorted_batches(feed, size)
    start, done = time.monotonic(), 0
    while done <= rounds or time.monotonic() - start < _LEAST_SECONDS:
        for name, (run, feeds) in jobs.items():
            time.sleep(SETTLE)
            turn = time.perf_counter()
            while (before := time.perf_counter()) - turn < 2 * SETTLE:
                for own in feeds:
                    run(own)
                if done:  # the first round warms up
                    yield name, time.perf_counter() - before
        done += 1


def _rows(subject: Subject, threads: int, rounds: int) -> Iterator[list[str]]:
    """Two sessions of one file can differ by several percent, so short runs get several."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    agreement, names = {}, [x.name for x in onnx.load(subject.path()).graph.input]
    with tempfile.TemporaryDirectory() as folder:
        files = [*_files(subject, Path(folder)).items()]
        for life in range(len(files) if subject.is_small else 1):
            runners = {k: runner(k, path, threads) for k, path in files[life:] + files[:life]}
            for label in _LENGTHS if subject.is_small else [_MIXED]:
                feed = _texts(_LENGTHS[label], names)
                if not life:
                    agreement[label] = _agreement(subject, runners, feed, threads)
                for name, seconds in _race(runners, feed, 1 if subject.is_small else rounds):
                    times[label][name].append(seconds)
            del runners
    for label, own in times.items():
        medians = {name: statistics.median(x) for name, x in own.items()}
        cells = [milliseconds(medians[x]) if x in medians else "-" for x in _ENTRANTS]
        others = medians["One batch"], min(medians[way] for way in _WAYS)
        gains = [f"{seconds / medians['Packed']:.2f}×" for seconds in others]
        yield [subject.name, label, *cells, *gains, agreement[label]]


def report(threads: int, rounds: int, only: list[str]) -> None:
    chosen = [s for s in _subjects() if not only or s.name in only]
    gains = ["One batch ÷ packed", "Best way ÷ packed", "Difference"]
    rows = (row for subject in chosen for row in _rows(subject, threads, rounds))
    print_table(["Model", "Texts", *_ENTRANTS, *gains], rows)
