"""Runs an OpenVINO model on named arrays, for verification and timing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fusion_pass.errors import ModelError
from fusion_pass.formats.openvino.compile import compile_owned
from fusion_pass.formats.openvino.devices import has_halves, is_gpu
from fusion_pass.formats.openvino.package import OvModel, cause, ov
from fusion_pass.formats.openvino.types import fill, to_array
from fusion_pass.graph.view import Feed


def require_fitting(model: OvModel, shapes: Sequence[Sequence[int]]) -> None:
    """Raises RuntimeError if shape inference rejects inputs of these shapes."""
    model.clone().reshape(dict(enumerate(map(ov.PartialShape, map(list, shapes)))))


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
            require_fitting(self._model, shapes)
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
            lacks = "F16" in str(error) and is_gpu(self._device) and not has_halves(self._device)
            reason = f"it needs float16, which {self._device} lacks" if lacks else cause(error)
            raise ModelError(f"OpenVINO cannot run it: {reason}") from error
        tensors = self._request.output_tensors
        return {name: to_array(x).copy() for name, x in zip(self._outputs, tensors, strict=True)}
