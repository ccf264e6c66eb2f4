"""How memory grows with the sequence and the weights, and matching time with the layers."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import fusion_pass
from fusion_pass.formats.onnx.demo import demo_model
from fusion_pass.formats.onnx.proto import Extent, point_at, tensor_bytes
from fusion_pass.pipeline import analyse
from models import exported
from tools.bench.memory import peak_megabytes
from tools.bench.tables import print_table

LENGTHS = (1024, 4096, 16384)
_TOO_LONG_UNFUSED = 8192


def _long_sequences(folder: Path, threads: int) -> Iterator[list[str]]:
    for name in ("llama.dynamo.sdpa.tf5", "mistral.torchscript.eager.tf4"):
        model, path = exported.load(name), folder / "model.onnx"
        for label, proto in (("original", model), ("fused", fusion_pass.fuse(model).model)):
            onnx.save(proto, path)
            cells = []
            for length in LENGTHS:
                feed = dict.fromkeys(
                    ("input_ids", "attention_mask"), np.ones((1, length), np.int64)
                )
                if label == "original" and length >= _TOO_LONG_UNFUSED:
                    cells.append("not run")
                else:
                    options = {
                        "feed": feed,
                        "threads": threads,
                        "library": fusion_pass.library_path(),
                    }
                    cells.append(f"{peak_megabytes('ort', path, **options):.0f}")
            yield [f"{name}, {label}", *cells]


def _large_model(folder: Path) -> list[str]:
    """The demo's graph with wide layers, and its weights in a file of zeros."""
    model, width, offset = demo_model(layers=32, heads=4, head_size=8), 2048, 0
    for node in model.graph.node:
        for tensor in (attribute.t for attribute in node.attribute if attribute.name == "value"):
            array = onnx.numpy_helper.to_array(tensor)
            sizes = {
                (0, 0, 4, 8): [0, 0, 32, 64],
                (0, 0, 32): [0, 0, width],
                (1.0,) * 32: [1] * width,
            }
            if (wider := sizes.get(tuple(array.ravel().tolist()))) is not None:
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(wider, array.dtype)))
    for tensor in model.graph.initializer:
        tensor.dims[:] = [width if size == 32 else size for size in tensor.dims]
        point_at(tensor, Extent(Path("weights.bin"), offset, tensor_bytes(tensor)))
        offset += tensor_bytes(tensor)
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = width
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    with (folder / "weights.bin").open("wb") as file:
        file.truncate(offset)
    assert analyse(folder / "large.onnx").report.fused == 32
    start = time.perf_counter()
    peak = peak_megabytes("fuse", folder / "large.onnx", output=str(folder / "out" / "fused.onnx"))
    return [f"{offset / 1e9:.1f}", f"{peak:.0f}", f"{time.perf_counter() - start:.1f}"]


def _matching() -> Iterator[list[str]]:
    for layers in (12, 30, 60, 120):
        model, cells = demo_model(layers, heads=2, head_size=8), []
        for job in (analyse, lambda m: fusion_pass.fuse(m, verify=False), fusion_pass.fuse):
            times = []
            for _ in range(5):
                start = time.perf_counter()
                assert job(model).report.fused == layers
                times.append(time.perf_counter() - start)
            cells.append(f"{np.median(times):.2f}")
        yield [str(layers), *cells]


def report(threads: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        headings = ["Peak process memory, MB", *(f"{length:,} tokens" for length in LENGTHS)]
        print_table(headings, _long_sequences(Path(name), threads))
        print_table(
            ["Weights, GB", "Peak memory of fusing, MB", "Seconds"], [_large_model(Path(name))]
        )
    print_table(["Layers", "Load and match, s", "Fuse, s", "Fuse and verify, s"], _matching())
