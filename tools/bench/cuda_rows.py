"""Times one attention in ONNX Runtime's CUDA provider, beside its own ops and PyTorch's."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import geometric_mean

import numpy as np
import onnx
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusion_pass
from fusion_pass.verify.compare import difference
from tools.bench.cuda_timing import Run, Seconds, Session, Setting, medians, on_device
from tools.bench.entrants import Entrant, Feed, Field
from tools.bench.rows import CUDA_ROWS, Data, Row
from tools.bench.tables import print_table

OURS = "ours fp32"
_BACKENDS = {
    SDPBackend.CUDNN_ATTENTION: "cuDNN",
    SDPBackend.FLASH_ATTENTION: "PyTorch",
    SDPBackend.EFFICIENT_ATTENTION: "PyTorch",
}


class CudaField(Field):
    def __init__(self, data: Data) -> None:
        super().__init__(data, threads=1)
        self.settings: dict[Run, Setting] = {}

    def peers(self) -> Iterator[Entrant]:
        # In float32 GroupQueryAttention falls back to the CPU, where the events do not see it.
        wide = self._data.dtype == np.float32
        for entrants in (self._unfused, self._attention, self._microsoft, self._torch):
            yield from (x for x in entrants() if not (wide and x.form == "GQA"))

    def _ort(
        self,
        name: str,
        form: str,
        model: onnx.ModelProto,
        feeds: list[Feed],
        shared: Sequence[str] = (),
    ) -> Entrant:
        inputs = {key: on_device(x) for key, x in feeds[0].items()}
        output = torch.empty_like(inputs["q"])
        try:
            run = Session(model).bound(inputs, [output, *(inputs[key] for key in shared)])
        except fusion_pass.ModelError as error:
            run = partial(_raise, error)
        return Entrant(name, form, [run], lambda: self._logical(output.cpu().numpy()))

    def _torch(self) -> Iterator[Entrant]:
        """Each back end alone. cuDNN's own op also takes a bias and the causal flag together."""
        causal = self._row.causal and not self._row.alibi
        for heads in self._head_forms(grouped=True):
            (feed,) = self._feeds({} if causal else self._ready_mask(), heads)
            tensors = list(map(on_device, feed.values()))
            grouped = tensors[0].shape[1] != tensors[1].shape[1]
            attend = partial(
                torch.nn.functional.scaled_dot_product_attention,
                *tensors,
                is_causal=causal,
                enable_gqa=grouped,
            )
            for backend, name in _BACKENDS.items():
                form, only = f"{backend.name.lower()}, {heads}", partial(sdpa_kernel, backend)
                yield self._called(name, form, partial(attend), only)
            if self._row.alibi:
                op = torch.ops.aten._scaled_dot_product_cudnn_attention
                both = partial(op, *tensors, False, 0.0, True)
                yield self._called("cuDNN", "bias and causal flag", lambda both=both: both()[0])

    def _called(self, name: str, form: str, call: Run, setting: Setting = nullcontext) -> Entrant:
        self.settings[call] = setting
        return Entrant(name, form, [call], lambda: self._logical(call().cpu().numpy()))


def _raise(error: Exception) -> None:
    raise error


def _is_right(entrant: Entrant, data: Data, setting: Setting) -> bool:
    """Ours must be. A peer's form that fails or is wrong is out."""
    try:
        with setting(), warnings.catch_warnings(action="ignore"):
            entrant.runs[0]()
            error = difference(entrant.output()[:1, :1].astype(np.float64), data.expected_sample)
        if error > 4e-3:
            raise ValueError(f"its error is {error:.1e}")
    except Exception as failure:
        if entrant.name.startswith("ours"):
            raise
        out = f"{data.row.name}: {entrant.name} ({entrant.form}) is out: {str(failure)[-100:]}"
        print(" ".join(out.split()), file=sys.stderr)
        return False
    return True


def time_row(row: Row, rounds: int, dtype: str) -> dict[str, Seconds]:
    """Each entrant's best form, by each clock."""
    data = Data(row, rotate=False, dtype=np.dtype(dtype).type)
    field = CudaField(data)
    modes = ["fp32", "fp16"] if dtype == "float32" else ["fp32"]
    entrants = [
        entrant
        for entrant in (*map(field.ours, modes), *field.peers())
        if _is_right(entrant, data, field.settings.get(entrant.runs[0], nullcontext))
    ]
    times = medians([entrant.runs[0] for entrant in entrants], rounds, field.settings)
    best: dict[str, Seconds] = {}
    for entrant, own in zip(entrants, times, strict=True):
        print(f"{row.name}: {entrant.name} ({entrant.form}): {own}", file=sys.stderr)
        other = best.get(entrant.name, own)
        best[entrant.name] = Seconds(min(own.device, other.device), min(own.wall, other.wall))
    return best


def _ratio(result: dict[str, Seconds], clock: str) -> float:
    peers = (getattr(own, clock) for name, own in result.items() if not name.startswith("ours"))
    return min(peers) / getattr(result[OURS], clock)


def _rate(row: Row, seconds: float, dtype: str) -> str:
    if row.queries == 1:
        cache = 2 * row.batch * row.kv_heads * row.keys * row.size * np.dtype(dtype).itemsize
        return f"{cache / seconds / 1e12:.2f} TB/s"
    if row.padded or row.alibi:  # what is skipped depends on the data
        return ""
    return f"{row.flops / (1 + row.causal) / seconds / 1e12:.0f} TFLOP/s"


def report(rounds: int, only: list[str], dtype: str) -> None:
    cudnn = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}, cuDNN {cudnn}, {dtype}. Times are in µs.\n")
    rows = [row for row in CUDA_ROWS if not only or row.name in only]
    results = [time_row(row, rounds, dtype) for row in rows]
    names = list(dict.fromkeys(name for result in results for name in result))
    for clock in ("device", "wall"):

        def cells(row: Row, result: dict[str, Seconds], clock: str = clock) -> list[str]:
            seconds = {name: getattr(own, clock) for name, own in result.items()}
            times = (f"{seconds[name] * 1e6:.1f}" if name in seconds else "-" for name in names)
            rate = _rate(row, seconds[OURS], dtype)
            return [row.name, row.sizes, *times, f"{_ratio(result, clock):.2f}×", rate]

        headings = ["Row", "B, H, KV heads, Sq, Sk, D", *names, "Best peer ÷ ours", "Our rate"]
        print_table(headings, map(cells, rows, results))
        mean = geometric_mean(_ratio(result, clock) for result in results)
        print(f"Geometric mean by the {clock} clock: {mean:.2f}×\n")
