"""What this machine has that fusion-pass can use, and what to install for the rest."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fusion_pass.errors import FusionPassError, MissingRuntimeError, brief
from fusion_pass.formats.onnx import sessions as ort
from fusion_pass.kernels import library
from fusion_pass.kernels.cuda import driver as cuda
from fusion_pass.releases import own_release, release_of

_OLDEST_GPU = 80


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    is_ready: bool = True


def examine() -> Iterator[Finding]:
    """A part that is missing or broken is a finding, never an error."""
    checks: dict[str, Callable[[], str]] = {
        "fusion-pass": _package,
        "Kernel library": library.library_path,
        "Instruction set": _instruction_set,
        "Precision modes": _products,
        "ONNX Runtime": _onnx_runtime,
        "NVIDIA GPUs": _nvidia_gpus,
        "CUDA provider": _cuda_provider,
        "NVRTC": cuda.nvrtc_release,
        "OpenVINO": _openvino,
        "OpenVINO extension": _openvino_extension,
        "OpenVINO GPUs": _openvino_gpus,
    }
    for topic, check in checks.items():
        try:
            yield Finding(topic, check())
        except (FusionPassError, OSError, RuntimeError) as error:
            yield Finding(topic, brief(error, 400), is_ready=False)


def _package() -> str:
    others = f"onnx {release_of('onnx')}, onnx-ir {release_of('onnx-ir')}"
    system = f"{platform.system()} {platform.machine()}"
    return f"{own_release()}, with {others}, on Python {platform.python_version()}, {system}"


def _instruction_set() -> str:
    chosen, usable = library.instruction_set(), library.instruction_sets()
    if chosen not in usable:
        raise MissingRuntimeError(f"FUSION_PASS_ISA is {chosen}, but must be one of {usable}")
    return f"{chosen}, of {', '.join(usable)}"


def _products() -> str:
    seconds = library.loop_timings()
    loops = {mode: library.loop_for(mode, seconds) for mode in ("bf16", "int8")}
    return "; ".join(
        f"{mode} multiplies in {library.LOOPS[loop]}"
        + f", {seconds['floats'] / seconds[loop]:.1f}× as fast as fp32" * (loop != "floats")
        for mode, loop in loops.items()
    )


def _onnx_runtime() -> str:
    runtime = ort.onnxruntime()
    if release_of("onnxruntime") and release_of("onnxruntime-gpu"):
        raise MissingRuntimeError(f"its two packages overwrite each other; {ort.REINSTALL} one")
    if (ort.installed_release() or ()) < ort.OLDEST_RELEASE:
        oldest = ".".join(map(str, ort.OLDEST_RELEASE))
        raise MissingRuntimeError(f"{runtime.__version__} is too old; upgrade to {oldest} or later")
    ort.register(runtime.SessionOptions())
    providers = (x.removesuffix("ExecutionProvider") for x in runtime.get_available_providers())
    return f"{runtime.__version__}, with the providers {', '.join(providers)}"


def _nvidia_gpus() -> str:
    gpus = cuda.gpus()
    found = ", ".join(f"{name} (sm_{capability})" for name, capability in gpus)
    if all(capability < _OLDEST_GPU for _, capability in gpus):
        raise MissingRuntimeError(f"{found or 'none'}; our kernel needs sm_{_OLDEST_GPU} or newer")
    return f"{found}, with a driver for CUDA {cuda.driver_release()}"


def _cuda_provider() -> str:
    if ort.installed_release() is None:
        raise MissingRuntimeError('the extra "fusion-pass[cuda]" brings it')
    ort.require_cuda()
    return "starts"


def _openvino() -> str:
    from fusion_pass.formats.openvino.package import release
    from fusion_pass.formats.openvino.read import core

    return f"{release()}, with the devices {', '.join(core().available_devices)}"


def _openvino_extension() -> str:
    """It is built now if it has not been."""
    try:
        from fusion_pass.formats.openvino.cpu.extension import extension_path
    except MissingRuntimeError as error:
        raise MissingRuntimeError("it needs OpenVINO") from error
    return str(extension_path())


def _openvino_gpus() -> str:
    try:
        from fusion_pass.formats.openvino.devices import is_gpu
        from fusion_pass.formats.openvino.read import core
    except MissingRuntimeError as error:
        raise MissingRuntimeError("they need OpenVINO") from error
    names = filter(is_gpu, core().available_devices)
    if gpus := [f"{name}: {core().get_property(name, 'FULL_DEVICE_NAME')}" for name in names]:
        return ", ".join(gpus)
    raise MissingRuntimeError(
        "none; the plugin needs libOpenCL.so.1 and the GPU's OpenCL driver, which for Intel's is "
        "the package intel-opencl-icd"
    )
