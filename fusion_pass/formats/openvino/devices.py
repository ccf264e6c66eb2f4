"""Asks OpenVINO about its devices."""

from __future__ import annotations

from fusion_pass.errors import MissingRuntimeError, OptionError
from fusion_pass.formats.openvino.gpu.device import limits_of
from fusion_pass.formats.openvino.gpu.tiles import Limits
from fusion_pass.formats.openvino.read import core


def is_gpu(device: str) -> bool:
    return device.partition(".")[0] == "GPU"


def has_halves(device: str) -> bool:
    return "FP16" in core().get_property(device, "OPTIMIZATION_CAPABILITIES")


def exact_settings(device: str) -> dict[str, str]:
    """By default the plugins lower the precision, and quantise activations and the KV cache."""
    if device != "CPU" and not is_gpu(device):
        return {"EXECUTION_MODE_HINT": "ACCURACY"}
    return {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "KV_CACHE_PRECISION": "f32",
    }


def require_device(device: str) -> None:
    if not isinstance(device, str):
        raise OptionError('the device must be a name, such as "CPU" or "GPU"')
    if device == "CPU" or device.startswith(("AUTO", "BATCH", "HETERO", "MULTI")):
        return
    present = core().available_devices
    known = {*present, *(name.partition(".")[0] for name in present)}
    if device not in known and device.removesuffix(".0") not in present:
        raise MissingRuntimeError(f'OpenVINO has no device "{device}", only {", ".join(present)}')


def device_limits(device: str) -> Limits:
    context = core().get_default_context(device).get_params().get("OCL_CONTEXT")
    return limits_of(0 if context is None else context.value)
