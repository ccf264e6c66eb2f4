"""Where a packed model gives zeros for padding, its source's outputs get zeros too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fusion_pass.formats.openvino.devices import exact_settings
from fusion_pass.formats.openvino.package import OvModel
from fusion_pass.formats.openvino.verify.runner import Runner
from fusion_pass.graph.view import Feed


class Padding:
    def __init__(self, masks: OvModel, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """`masks` gives, for each of these outputs, a tensor that is true at its real tokens."""
        self._arguments = masks, inputs, outputs

    @cached_property
    def _run(self) -> Runner:
        return Runner(*self._arguments, "CPU", exact_settings("CPU"))

    def cleared(self, feed: Feed, outputs: dict[str, Any]) -> dict[str, Any]:
        return outputs | {
            name: np.where(mask, outputs[name], np.zeros((), outputs[name].dtype))
            for name, mask in self._run(feed).items()
        }
