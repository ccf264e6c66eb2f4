"""Holds a fused ONNX model until it is saved, and guards the source's weights meanwhile."""

from __future__ import annotations

from pathlib import Path

import onnx

from fusion_pass.formats.files import refuse_changed, version
from fusion_pass.formats.onnx.proto import copy, external_tensors, inline, weight_files
from fusion_pass.formats.onnx.save import save
from fusion_pass.formats.sources import ModelSource, entry


class OnnxOutput:
    def __init__(self, proto: onnx.ModelProto, source: ModelSource) -> None:
        self._proto, self._source = proto, entry(source)
        self._weights = {path: version(path) for path in weight_files(proto)}

    def model(self) -> onnx.ModelProto:
        if weight_files(self._proto):
            self._require_same_weights()
            proto = copy(self._proto)
            for tensor in list(external_tensors(proto)):
                inline(tensor)
            self._proto = proto
        return self._proto

    def save(self, path: Path) -> None:
        self._require_same_weights()
        save(self._proto, path, share_weights=entry(path) == self._source)

    def _require_same_weights(self) -> None:
        refuse_changed(x for x in weight_files(self._proto) if version(x) != self._weights[x])
