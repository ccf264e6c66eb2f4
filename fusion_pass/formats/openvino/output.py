"""Holds a fused OpenVINO model until it is saved, and guards the source's weights meanwhile."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fusion_pass.errors import SaveError
from fusion_pass.formats.files import refuse_changed, version
from fusion_pass.formats.onnx.load import source_weights
from fusion_pass.formats.openvino.save import save
from fusion_pass.formats.sources import ModelSource, entry, is_openvino, weights_file


class OpenVinoOutput:
    def __init__(self, model: Any, source: ModelSource) -> None:
        self._model, self._source = model, entry(source)
        files = [Path(source)] if isinstance(source, str | os.PathLike) else []
        mapped = (weights_file(path) for path in files if is_openvino(path))
        self._weights = {path: version(path) for path in mapped}
        self._needed = {os.path.realpath(x) for path in files for x in source_weights(path)}

    def model(self) -> Any:
        # A file that was replaced or removed is still mapped as it was, unlike one written to.
        now = {path: version(path) or (None,) for path in self._weights}
        refuse_changed(
            x for x, old in self._weights.items() if old and old[0] == now[x][0] and old != now[x]
        )
        return self._model

    def save(self, path: Path) -> None:
        weights = entry(weights_file(path)) if path.suffix == ".xml" else None
        if weights and str(Path(*weights)) in self._needed and entry(path) != self._source:
            raise SaveError(f"{path}: its .bin holds the source's weights; choose another name")
        save(self.model(), path)
