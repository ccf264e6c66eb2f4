"""Runs ONNX Runtime and PyTorch on one CUDA stream, and times both in the same two ways."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
import torch  # first, as it loads the CUDA libraries that ONNX Runtime needs

import fusion_pass
from fusion_pass.formats.onnx.sessions import CUDA, onnxruntime

Run = Callable[[], Any]
Setting = Callable[[], AbstractContextManager]  # entered round a turn, outside its timing

_BURST = 0.005  # seconds of work in each turn
_CYCLES_PER_SECOND = 2e9


@dataclass(frozen=True)
class Seconds:
    device: float  # between CUDA events, with the calls queued beforehand
    wall: float  # from one call to the end of its work


@cache
def stream() -> torch.cuda.Stream:
    torch.cuda.set_stream(own := torch.cuda.Stream())
    return own


def on_device(array: np.ndarray) -> torch.Tensor:
    with torch.cuda.stream(stream()):
        return torch.from_numpy(np.ascontiguousarray(array)).cuda().reshape(array.shape)


class Session:
    """A model in the CUDA provider, whose runs return once they are queued."""

    def __init__(self, model: onnx.ModelProto) -> None:
        runtime = onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        providers = [(CUDA, {"user_compute_stream": str(stream().cuda_stream)})]
        self._session = fusion_pass.ort_session(model, providers, options=options)
        self._options = runtime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # If this is missing, the Python wrapper raises and catches an error in each run: 50 µs.
        self._options.add_run_config_entry("gpu_graph_id", "0")

    def bound(self, inputs: Mapping[str, torch.Tensor], outputs: Sequence[torch.Tensor]) -> Run:
        def describe(x: torch.Tensor) -> tuple:
            dtype = np.dtype(str(x.dtype).removeprefix("torch."))
            return "cuda", 0, dtype.type, tuple(x.shape), x.data_ptr()

        stream().synchronize()
        binding = self._session.io_binding()
        for name, tensor in inputs.items():
            binding.bind_input(name, *describe(tensor))
        for output, tensor in zip(self._session.get_outputs(), outputs, strict=True):
            binding.bind_output(output.name, *describe(tensor))
        return lambda keep=(inputs, outputs): self._session.run_with_iobinding(
            binding, self._options
        )


def _turn(run: Run) -> Seconds:
    walls, queueing = [], []
    while len(walls) < 3 or (sum(walls) < _BURST and len(walls) < 20):
        start = time.perf_counter()
        run()
        queueing.append(time.perf_counter() - start)
        stream().synchronize()
        walls.append(time.perf_counter() - start)
    # The stream idles while the host queues the calls, so the events see no gap that it leaves.
    torch.cuda._sleep(int((2 * sum(queueing) + 5e-4) * _CYCLES_PER_SECOND))
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    begin.record()
    for _ in walls:
        run()
    end.record()
    end.synchronize()
    return Seconds(begin.elapsed_time(end) / 1000 / len(walls), statistics.median(walls))


def medians(runs: Sequence[Run], rounds: int, settings: Mapping[Run, Setting]) -> list[Seconds]:
    """The entrants take turns, and rest between them so that none inherits a throttled clock."""
    turns: list[list[Seconds]] = [[] for _ in runs]
    for run in runs:  # a first run loads libraries, and may compile
        with settings.get(run, nullcontext)():
            run()
    stream().synchronize()
    for _ in range(rounds):
        for run, own in zip(runs, turns, strict=True):
            time.sleep(0.02)
            with settings.get(run, nullcontext)():
                own.append(_turn(run))
    return [
        Seconds(statistics.median(x.device for x in own), statistics.median(x.wall for x in own))
        for own in turns
    ]
