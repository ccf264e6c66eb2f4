"""A whole encoder in OpenVINO, in float32: unfused, and fused for each target."""

from __future__ import annotations

import statistics
from functools import partial

import fusion_pass
from fusion_pass.formats.openvino.devices import is_gpu
from fusion_pass.formats.openvino.read import core
from fusion_pass.verify.compare import difference
from tools import published
from tools.bench.tables import milliseconds, print_table
from tools.bench.turns import burst
from tools.bench.whole import sentences

_F32 = {"INFERENCE_PRECISION_HINT": "f32"}
_SHAPES = ((8, 512), (8, 128), (1, 16))


def report(device: str, rounds: int, path: str | None = None) -> None:
    source = path or published.minilm()
    targets = ["openvino"] + ["openvino-gpu"] * is_gpu(device)
    models = [source, *(fusion_pass.fuse(source, target).model for target in targets)]
    requests = [
        fusion_pass.compile_openvino(model, device, _F32).create_infer_request() for model in models
    ]
    on_cpu = fusion_pass.compile_openvino(source, "CPU", _F32)
    print(f"{core().get_property(device, 'FULL_DEVICE_NAME')}, float32. Times are in ms.\n")

    def cells(batch: int, length: int) -> list[str]:
        feed = sentences(batch, length)
        want = on_cpu(feed)[0]
        errors = [difference(request.infer(feed)[0], want) for request in requests]
        times: list[list[float]] = [[] for _ in requests]
        for _ in range(rounds):
            for request, own in zip(requests, times, strict=True):
                own += burst([partial(request.infer, feed, share_outputs=True)])
        unfused, *fused = map(statistics.median, times)
        ratios = (f"{milliseconds(seconds)} ({unfused / seconds:.2f}×)" for seconds in fused)
        return [f"{batch} × {length}", milliseconds(unfused), *ratios, f"{max(errors[1:]):.0e}"]

    headings = ["Batch × tokens", "Unfused", *targets, "Difference from the CPU's unfused output"]
    print_table(headings, (cells(*shape) for shape in _SHAPES))
