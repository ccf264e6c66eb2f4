"""Compiles OpenVINO models, with our kernels."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusion_pass.errors import ModelError, OptionError
from fusion_pass.formats.openvino.cpu.layer import with_kernel
from fusion_pass.formats.openvino.devices import device_limits, has_halves, is_gpu, require_device
from fusion_pass.formats.openvino.gpu.config import write_config
from fusion_pass.formats.openvino.gpu.device import as_chosen
from fusion_pass.formats.openvino.gpu.layer import kernels_in
from fusion_pass.formats.openvino.gpu.views import are_intact
from fusion_pass.formats.openvino.op import CPU_TARGET, expand, fused_ops, target_of, unfused
from fusion_pass.formats.openvino.package import OvModel, cause, ov
from fusion_pass.formats.openvino.read import core
from fusion_pass.formats.openvino.walk import all_nodes, redirect

_CACHE_SETTINGS = ("CACHE_DIR", "CACHE_PATH")


def compile_owned(model: OvModel, device: str, config: Mapping[Any, Any]) -> Any:
    """Our ops are replaced in `model` itself, which must be the caller's to change."""
    require_device(device)
    if not isinstance(config, Mapping) or not all(
        isinstance(x, str) or callable(x) for x in config
    ):
        raise OptionError("the config must be a dict from property names to values")
    settings = {name if isinstance(name, str) else name(): x for name, x in config.items()}
    if device == "GPU" and "DEVICE_ID" in settings:
        device = f"GPU.{settings.pop('DEVICE_ID')}"
    try:
        if is_gpu(device) and not has_halves(device):
            decompress(model)
        if next(fused_ops(model), None) is None:
            return core().compile_model(model, device, settings)
        is_for_cpu = target_of(model) == CPU_TARGET
        if is_for_cpu and device == "CPU":
            return with_kernel(model).compile_model(model, device, settings)
        if is_gpu(device) and not is_for_cpu:
            return _compile_with_kernels(model, device, settings)
        if is_for_cpu:
            _warn(f'on "{device}" the fused ops run unfused; name "CPU" to get the kernel')
        elif "GPU" in device or device == "AUTO":
            _warn(f'on "{device}" the fused ops run unfused; name one GPU to get the kernel')
        if device == "CPU":  # whose own fusion of these ops is wrong for some shapes
            settings.setdefault("SNIPPETS_MODE", "DISABLE")
        expand(model, unfused)
        return core().compile_model(model, device, settings)
    except RuntimeError as error:
        raise ModelError(f"OpenVINO cannot compile it for {device}: {cause(error)}") from error


def decompress(model: OvModel) -> None:
    """IR stores weights in float16 by default, which a GPU without that type cannot read."""
    for node in all_nodes(model):
        if node.get_type_name() == "Convert" and node.get_element_type() == ov.Type.f32:
            stored = node.input_value(0).get_node()
            if isinstance(stored, ov.op.Constant) and stored.get_element_type() == ov.Type.f16:
                redirect(node.output(0), ov.op.Constant(stored.data.astype("float32")).output(0))


def _compile_with_kernels(model: OvModel, device: str, settings: dict[str, Any]) -> Any:
    settings, limits = _without_cache(settings), as_chosen(device_limits(device))

    def attempt(own: OvModel, *, views: bool) -> Any:
        with (
            kernels_in(own, limits, views=views) as kernels,
            tempfile.TemporaryDirectory(prefix="fusion-pass-") as folder,
        ):
            config = write_config(kernels.variants, Path(folder), settings.get("CONFIG_FILE"))
            compiled = core().compile_model(own, device, settings | {"CONFIG_FILE": str(config)})
            return compiled if are_intact(compiled, kernels.uses) else None

    if compiled := attempt(model.clone(), views=True):
        for op in list(fused_ops(model)):
            op.set_arguments([])  # it is never freed, and would keep the weights alive
        return compiled
    return attempt(model, views=False)


def _without_cache(settings: Mapping[str, Any]) -> dict[str, Any]:
    """After a hit in the model cache, the plugin crashes on a custom op or runs a stale kernel."""
    kept = {}
    for name, value in settings.items():
        if name not in _CACHE_SETTINGS:
            kept[name] = _without_cache(value) if isinstance(value, Mapping) else value
        elif value:
            _warn(f"{name} is ignored, as OpenVINO's cache cannot hold a custom GPU kernel")
    return kept


def _warn(message: str) -> None:
    warnings.warn(f"fusion-pass: {message}", RuntimeWarning, stacklevel=2)
