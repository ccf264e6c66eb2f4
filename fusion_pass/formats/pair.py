"""Opens two models in one runtime, to compare them or to time them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusion_pass.errors import OptionError
from fusion_pass.formats.onnx.convert import to_ir, to_proto
from fusion_pass.formats.onnx.load import load
from fusion_pass.formats.onnx.op import precisions
from fusion_pass.formats.onnx.sessions import Runner, names_cuda, onnxruntime, require_cuda
from fusion_pass.formats.onnx.verify.subject import OnnxSubject
from fusion_pass.formats.onnx.view import read_view
from fusion_pass.formats.sources import ModelSource, is_openvino, name_of
from fusion_pass.graph.view import Graph
from fusion_pass.kernels.library import instruction_set
from fusion_pass.verify.subject import Run, Subject


@dataclass(frozen=True)
class Pair:
    view: Graph  # of the first
    subjects: tuple[Subject, Subject]
    modes: list[str]  # of the fused ops in either
    # Given which of the two and a number of threads: a run with every optimisation on, and where.
    at_full_speed: Callable[[int, int], tuple[Run, str]]


def open_pair(a: ModelSource, b: ModelSource, device: str | None) -> Pair:
    """ONNX Runtime serves unless either model is IR, or an OpenVINO device is named."""
    on_cuda, has_ir = names_cuda(device), is_openvino(a) or is_openvino(b)
    if on_cuda and has_ir:
        raise OptionError("the device CUDA is ONNX Runtime's, which cannot run OpenVINO's IR")
    if has_ir or not (on_cuda or device is None):
        return _in_openvino(a, b, device or "CPU")
    onnxruntime()
    protos = load(a), load(b)
    if on_cuda:
        require_cuda()
    model = to_ir(protos[0], name_of(a))
    to_ir(protos[1], name_of(b))  # a damaged file is bad input, not a mismatch

    def at_full_speed(which: int, threads: int) -> tuple[Run, str]:
        run = Runner(protos[which], optimize=True, threads=threads, cuda={} if on_cuda else None)
        return run, f"Kernel: {'CUDA' if on_cuda else instruction_set()}"

    subjects = OnnxSubject(to_proto(model, protos[0]), True), OnnxSubject(protos[1], True, on_cuda)
    modes = [mode for proto in protos for mode in precisions(proto)]
    return Pair(read_view(model), subjects, modes, at_full_speed)


def _in_openvino(a: ModelSource, b: ModelSource, device: str) -> Pair:
    from fusion_pass.formats.openvino import devices as ov_devices
    from fusion_pass.formats.openvino import read as ov_read
    from fusion_pass.formats.openvino.op import fused_ops
    from fusion_pass.formats.openvino.verify import runner as ov_runner
    from fusion_pass.formats.openvino.verify.subject import OpenVinoSubject
    from fusion_pass.formats.openvino.view import reader as ov_view

    ov_devices.require_device(device)
    (first, labels), (second, _) = ov_read.read(a), ov_read.read(b)
    subjects = OpenVinoSubject.of(first), OpenVinoSubject.of(second, device, like=first)

    def at_full_speed(which: int, threads: int) -> tuple[Run, str]:
        own = subjects[which]
        config = {"INFERENCE_NUM_THREADS": threads} if threads and device == "CPU" else {}
        run = ov_runner.Runner(own.model, own.inputs, own.outputs, device, config)
        return run, f"OpenVINO on {device}{run.precision()}"

    modes = [op.attention.precision for model in (first, second) for op in fused_ops(model)]
    return Pair(ov_view.read_view(first, labels), subjects, modes, at_full_speed)
