"""Times one attention inside OpenVINO's GPU plugin, in float32, with all tensors on the device."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import fusion_pass
from fusion_pass.formats.openvino.package import OvModel, ov
from fusion_pass.formats.openvino.read import core
from fusion_pass.verify.compare import difference
from tools.bench.rows import GPU_ROWS, Data, Row, plain_graph
from tools.bench.tables import milliseconds, print_table
from tools.bench.turns import burst

OURS, FIXED, UNFUSED, STOCK = "Ours", "Ours, fixed shapes", "Unfused", "Stock SDPA"
_F32 = {"INFERENCE_PRECISION_HINT": "f32"}


@dataclass(frozen=True)
class Entrant:
    name: str
    model: OvModel
    inputs: list[np.ndarray]


def ours(data: Data) -> Iterator[Entrant]:
    inputs = [data.query, *data.sets[0]] + [data.padding] * data.row.padded
    source = core().read_model(plain_graph(data).SerializeToString(), b"")
    for name in (OURS, FIXED):
        if name == FIXED:
            source.reshape({index: list(x.shape) for index, x in enumerate(inputs)})
        result = fusion_pass.fuse(source, "openvino-gpu", verify=False)
        assert result.report.fused == 1
        yield Entrant(name, result.model, inputs)


def peers(data: Data, *, fixed: bool) -> Iterator[Entrant]:
    """They get a ready mask, and grouped heads repeated beforehand or folded into the rows."""
    row, ops = data.row, ov.opset13
    query, (key, value) = data.query, data.sets[0]
    if row.queries == 1:
        query = query.reshape(row.batch, row.kv_heads, row.group, row.size)
    else:
        key, value = (np.repeat(x, row.group, axis=1) for x in (key, value))
    masks = [data.padding] if row.padded else [data.dense_mask] if row.causal else []

    def parameters(arrays: list[np.ndarray]) -> list:
        shapes = [
            list(x.shape) if fixed else [-1, x.shape[1], -1, row.size if n < 3 else -1]
            for n, x in enumerate(arrays)
        ]
        return [ops.parameter(shape, np.float32) for shape in shapes]

    inputs = [query, key, value, *masks]
    q, k, v, *mask = given = parameters(inputs)
    scores = ops.matmul(ops.multiply(q, np.float32(row.size**-0.5)), k, False, True)
    weights = ops.softmax(ops.add(scores, *mask) if mask else scores, 3)
    yield Entrant(UNFUSED, ov.Model([ops.matmul(weights, v, False, False)], given), inputs)
    for causal in (False, True) if row.causal and not row.alibi else (False,):
        own = inputs[:3] if causal else inputs
        given = parameters(own)
        output = ops.scaled_dot_product_attention(*given, causal=causal)
        yield Entrant(STOCK, ov.Model([output], given), own)


class Timed:
    """An entrant that has been compiled, run once and checked."""

    def __init__(self, entrant: Entrant, data: Data, device: str) -> None:
        self.name, self.times = entrant.name, []
        compiled = fusion_pass.compile_openvino(entrant.model, device, _F32)
        self._request, context = compiled.create_infer_request(), core().get_default_context(device)
        shapes = [x.shape for x in (*entrant.inputs, entrant.inputs[0])]
        self._tensors = [context.create_tensor(ov.Type.f32, ov.Shape(x), {}) for x in shapes]
        for tensor, array in zip(self._tensors, entrant.inputs, strict=False):
            tensor.copy_from(ov.Tensor(np.ascontiguousarray(array)))
        for port, tensor in zip((*compiled.inputs, *compiled.outputs), self._tensors, strict=True):
            self._request.set_tensor(port.any_name, tensor)
        self.run()
        self._tensors[-1].copy_to(output := ov.Tensor(ov.Type.f32, ov.Shape(shapes[-1])))
        error = difference(output.data.reshape(data.query.shape)[:1, :1], data.expected_sample)
        if error > 1e-4:
            raise ValueError(f"its error is {error:.1e}")

    def run(self) -> None:
        self._request.start_async()
        self._request.wait()


def time_row(row: Row, device: str, rounds: int) -> dict[str, float]:
    """Each entrant's best form."""
    data = Data(row, rotate=False)
    field = [Timed(entrant, data, device) for entrant in ours(data)]
    # With fixed shapes and 2 GiB of scores, compile_model hangs on NVIDIA's driver.
    fits = 4 * row.batch * row.heads * row.queries * row.keys < 2**31
    for entrant in (*(peers(data, fixed=True) if fits else ()), *peers(data, fixed=False)):
        try:
            field.append(Timed(entrant, data, device))
        except (ValueError, RuntimeError, fusion_pass.ModelError) as failure:
            print(f"{row.name}: {entrant.name} is out: {str(failure)[-120:]}", file=sys.stderr)
    for _ in range(rounds):
        for timed in field:
            timed.times += burst([timed.run])
    best: dict[str, float] = {}
    for timed in field:
        best[timed.name] = min(best.get(timed.name, np.inf), statistics.median(timed.times))
    return best


def report(device: str, rounds: int, only: list[str]) -> None:
    print(f"{core().get_property(device, 'FULL_DEVICE_NAME')}, float32. Times are in ms.\n")

    def cells(row: Row) -> list[str]:
        seconds = time_row(row, device, rounds)
        peer = min(seconds.get(name, np.inf) for name in (UNFUSED, STOCK))
        needed = row.flops / (2 if row.causal else 1)
        rates = " / ".join(f"{needed / seconds[name] / 1e12:.1f}" for name in (OURS, FIXED))
        return [
            row.name,
            row.sizes,
            *(milliseconds(seconds.get(name)) for name in (UNFUSED, STOCK, OURS, FIXED)),
            " / ".join(f"{peer / seconds[name]:.1f}×" for name in (OURS, FIXED)),
            "" if row.padded or row.queries == 1 else rates,
        ]

    headings = ["Row", "B, H, KV heads, Sq, Sk, D", UNFUSED, STOCK, OURS, FIXED]
    rows = [row for row in GPU_ROWS if not only or row.name in only]
    print_table([*headings, "Best peer ÷ ours", "TFLOP/s"], map(cells, rows))
