"""Compiles and runs OpenVINO models, with our kernel on GPUs."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusion_pass.errors import MissingRuntimeError, ModelError, OptionError
from fusion_pass.graph.ov_types import fill, to_array
from fusion_pass.graph.ov_walk import all_nodes, redirect
from fusion_pass.lower.ov_op import expand, fused_ops
from fusion_pass.lower.ov_plain import unfused
from fusion_pass.ov_import import OvModel, cause, ov
from fusion_pass.runtime.opencl.device import limits_of
from fusion_pass.runtime.opencl.tiles import Limits
from fusion_pass.runtime.ort import Feed
from fusion_pass.runtime.ov_kernel import kernels_in
from fusion_pass.runtime.ov_read import core

_CACHE_SETTINGS = ("CACHE_DIR", "CACHE_PATH")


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
        if is_gpu(device):
            return _compile_with_kernels(model, device, settings)
        if "GPU" in device or device == "AUTO":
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


def device_limits(device: str) -> Limits:
    context = core().get_default_context(device).get_params().get("OCL_CONTEXT")
    return limits_of(0 if context is None else context.value)


def _compile_with_kernels(model: OvModel, device: str, settings: dict[str, Any]) -> Any:
    settings = _without_cache(settings)
    with (
        kernels_in(model, device_limits(device)) as kernels,
        tempfile.TemporaryDirectory(prefix="fusion-pass-") as folder,
    ):
        config = kernels.write(Path(folder), settings.get("CONFIG_FILE"))
        return core().compile_model(model, device, settings | {"CONFIG_FILE": str(config)})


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


class Runner:
    """Runs a model, each time from its initial state. What OpenVINO rejects is a ModelError."""

    def __init__(
        self,
        model: OvModel,
        inputs: Sequence[str],
        outputs: Sequence[str],
        device: str,
        config: Mapping[str, Any],
    ) -> None:
        """The model's inputs and outputs go by the given names."""
        self._model, self._device, self._config = model, device, config
        self._compiled = self._compile()
        self._request = self._compiled.create_infer_request()
        self._inputs, self._outputs = inputs, outputs
        # On one thread, the CPU plugin runs on past shapes that do not fit, and then crashes.
        lone = device == "CPU" and self._compiled.get_property("INFERENCE_NUM_THREADS") == 1
        self._fitting: set[tuple[tuple[int, ...], ...]] | None = set() if lone else None

    def _compile(self) -> Any:
        return compile_owned(self._model.clone(), self._device, self._config)

    def precision(self) -> str:
        """Such as " in f16", or nothing if the device does not say."""
        if is_gpu(self._device) and not has_halves(self._device):
            return " in f32"
        try:
            return f" in {self._compiled.get_property('INFERENCE_PRECISION_HINT').to_string()}"
        except RuntimeError:
            return ""

    def _check_shapes(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        if self._fitting is not None and shapes not in self._fitting:
            self._model.clone().reshape(dict(enumerate(map(ov.PartialShape, map(list, shapes)))))
            self._fitting.add(shapes)

    def __call__(self, feed: Feed) -> dict[str, Any]:
        try:
            self._check_shapes(tuple(feed[name].shape for name in self._inputs))
            if self._request is None:
                self._compiled = self._compile()
                self._request = self._compiled.create_infer_request()
            self._request.reset_state()
            for index, name in enumerate(self._inputs):
                fill(self._request.get_input_tensor(index), feed[name])
            self._request.infer(share_outputs=True)
        except KeyError as error:
            raise ModelError(f'it needs the input "{error.args[0]}"') from error
        except RuntimeError as error:
            # After a failed run, the CPU plugin's compiled model gives garbage for valid inputs.
            self._request = None
            raise ModelError(f"OpenVINO cannot run it: {cause(error)}") from error
        tensors = self._request.output_tensors
        return {name: to_array(x).copy() for name, x in zip(self._outputs, tensors, strict=True)}
