"""Where a packed model gives zeros for padding, its source's outputs get zeros too."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from fusion_pass.formats.onnx.convert import defined_in, to_ir, to_proto
from fusion_pass.formats.onnx.editor import remove_dead
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.graph.view import Feed


class Padding:
    def __init__(self, proto: onnx.ModelProto, masks: Mapping[str, str]) -> None:
        """`masks` names, for some outputs, the tensor that is true at their real tokens."""
        model = to_ir(proto, "the model")
        values = {value.name: value for value in defined_in(model.graph)}
        model.graph.outputs[:] = [values[name] for name in dict.fromkeys(masks.values())]
        remove_dead(model)
        model.functions.clear()
        self._types = {x.name: x.dtype.numpy() for x in model.graph.inputs if x.uses() and x.dtype}
        model.graph.inputs[:] = [x for x in model.graph.inputs if x.uses()]
        self._proto, self._masks = to_proto(model, proto), masks

    @cached_property
    def _run(self) -> Runner:
        return Runner(self._proto, library=False)

    def cleared(self, feed: Feed, outputs: dict[str, Any]) -> dict[str, Any]:
        """The feed may have been widened, or have more inputs."""
        own = {k: np.asarray(x, self._types[k]) for k, x in feed.items() if k in self._types}
        real = self._run(own)
        return outputs | {
            name: np.where(real[mask], outputs[name], np.zeros((), outputs[name].dtype))
            for name, mask in self._masks.items()
        }
