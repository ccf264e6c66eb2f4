"""Holds a fused model until it is saved, and guards the source's weights meanwhile."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx

from fusion_pass.errors import ModelError, SaveError
from fusion_pass.graph import onnx_save
from fusion_pass.graph.onnx_load import load
from fusion_pass.graph.onnx_proto import copy, external_tensors, inline, weight_files
from fusion_pass.graph.sources import ModelSource, is_openvino, weights_file


def source_weights(source: Path) -> set[Path]:
    return {weights_file(source)} if is_openvino(source) else weight_files(load(source))


def output_for(model: Any, source: ModelSource) -> OnnxOutput | OpenVinoOutput:
    return (OnnxOutput if isinstance(model, onnx.ModelProto) else OpenVinoOutput)(model, source)


class OnnxOutput:
    def __init__(self, proto: onnx.ModelProto, source: ModelSource) -> None:
        self._proto, self._source = proto, _entry(source)
        self._weights = {path: _version(path) for path in weight_files(proto)}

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
        onnx_save.save(self._proto, path, share_weights=_entry(path) == self._source)

    def _require_same_weights(self) -> None:
        _refuse(x for x in weight_files(self._proto) if _version(x) != self._weights[x])


class OpenVinoOutput:
    def __init__(self, model: Any, source: ModelSource) -> None:
        self._model, self._source = model, _entry(source)
        files = [Path(source)] if isinstance(source, str | os.PathLike) else []
        mapped = (weights_file(path) for path in files if is_openvino(path))
        self._weights = {path: _version(path) for path in mapped}
        self._needed = {os.path.realpath(x) for path in files for x in source_weights(path)}

    def model(self) -> Any:
        # A file that was replaced or removed is still mapped as it was, unlike one written to.
        now = {path: _version(path) or (None,) for path in self._weights}
        _refuse(
            x for x, old in self._weights.items() if old and old[0] == now[x][0] and old != now[x]
        )
        return self._model

    def save(self, path: Path) -> None:
        from fusion_pass.graph import ov_save

        weights = _entry(weights_file(path)) if path.suffix == ".xml" else None
        if weights and str(Path(*weights)) in self._needed and _entry(path) != self._source:
            raise SaveError(f"{path}: its .bin holds the source's weights; choose another name")
        ov_save.save(self.model(), path)


def _refuse(changed: Iterable[Path]) -> None:
    for path in changed:
        raise ModelError(f"{path}: the weights have changed since the model was fused")


def _entry(path: ModelSource) -> tuple[str, str] | None:
    """The folder and the name of a file, which may itself be a link."""
    if not isinstance(path, str | os.PathLike):
        return None
    return os.path.realpath(Path(path).parent), Path(path).name


def _version(path: Path) -> tuple[int, ...] | None:
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)
