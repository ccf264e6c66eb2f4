"""A whole encoder in OpenVINO: unfused, and fused for each target."""

from __future__ import annotations

import statistics
from functools import partial

import numpy as np

import fusion_pass
from fusion_pass.formats.openvino.devices import is_gpu
from fusion_pass.formats.openvino.read import core
from fusion_pass.graph.view import Feed
from fusion_pass.verify.compare import difference
from tools import published
from tools.bench.tables import milliseconds, print_table
from tools.bench.turns import burst
from tools.bench.whole import sentences

_F32 = {"INFERENCE_PRECISION_HINT": "f32"}
_SHAPES = ((8, 512), (8, 128), (1, 16))


def _feeds() -> dict[str, Feed]:
    feeds = {f"{batch} × {length}": sentences(batch, length) for batch, length in _SHAPES}
    lengths = np.geomspace(16, 512, 16).round()[:, None]
    mask = (np.arange(512) < lengths).astype(np.int64)
    return feeds | {"16 of 16 to 512": sentences(16, 512) | {"attention_mask": mask}}


def report(device: str, rounds: int, path: str | None = None, *, exact: bool = True) -> None:
    """Unless `exact`, the device computes in its default precision."""
    source = path or published.minilm()
    ours = "openvino-gpu" if is_gpu(device) else "openvino-cpu"
    ways = {target: partial(fusion_pass.fuse, source, target) for target in ("openvino", ours)}
    if not is_gpu(device):
        ways["packed"] = partial(ways[ours], unspecified_padding=True)
    if not exact:
        ways["packed, bf16"] = partial(ways["packed"], "bf16")
    compiled = [
        fusion_pass.compile_openvino(model, device, _F32 if exact else {})
        for model in (source, *(way().model for way in ways.values()))
    ]
    requests = [model.create_infer_request() for model in compiled]
    on_cpu = fusion_pass.compile_openvino(source, "CPU", _F32)
    precision = compiled[0].get_property("INFERENCE_PRECISION_HINT").to_string()
    print(f"{core().get_property(device, 'FULL_DEVICE_NAME')}, {precision}. Times are in ms.\n")

    def cells(name: str, feed: Feed) -> list[str]:
        real = feed["attention_mask"].astype(bool)
        want = on_cpu(feed)[0][real]
        errors = [difference(request.infer(feed)[0][real], want) for request in requests]
        times: list[list[float]] = [[] for _ in requests]
        for _ in range(rounds):
            for request, own in zip(requests, times, strict=True):
                own += burst([partial(request.infer, feed, share_outputs=True)])
        unfused, *fused = map(statistics.median, times)
        ratios = (f"{milliseconds(seconds)} ({unfused / seconds:.2f}×)" for seconds in fused)
        return [name, milliseconds(unfused), *ratios, f"{max(errors[1:]):.0e}"]

    headings = ["Batch × tokens", "Unfused", *ways, "Difference from the CPU's unfused output"]
    print_table(headings, (cells(*item) for item in _feeds().items()))
