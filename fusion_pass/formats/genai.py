"""ONNX Runtime GenAI's configuration, which can name a library for its sessions to load."""

from __future__ import annotations

import json
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from fusion_pass.errors import ModelError

CONFIG = "genai_config.json"
LIBRARY = "libfusion_pass.so"  # GenAI loads it only from the model's own folder


class Config:
    def __init__(self, root: Path, data: Any) -> None:
        self._path, self._data = root / CONFIG, data
        model = data.get("model") if isinstance(data, dict) else None
        if not isinstance(model, dict) or not isinstance(model.get("decoder"), dict):
            raise ModelError(f'{self._path}: has no "model" with a "decoder"')
        names = [part["filename"] for part in _parts(model) if "filename" in part]
        for name in names or [None]:
            if not isinstance(name, str) or (name and not (root / name).is_file()):
                raise ModelError(f"{self._path}: its model file {json.dumps(name)} is missing")
        self.models = [Path(name) for name in names if name]
        for options in _session_options(data):
            if not isinstance(options, dict) or not isinstance(
                options.get("provider_options", []), list
            ):
                raise ModelError(f'{self._path}: its "session_options" are malformed')

    def obstacle(self) -> str | None:
        """Why its sessions could not run our op, if they could not."""
        for options in _session_options(self._data):
            if options.get("custom_ops_library") not in (None, "", LIBRARY):
                return f"{self._path}: names a library already, and GenAI loads only one"
            providers = (x for x in options.get("provider_options", []) if isinstance(x, dict))
            for name in (name for provider in providers for name in provider):
                if name.lower() not in ("cpu", "cuda"):
                    return f'{self._path}: its provider "{name}" has no kernel of ours'
        return None

    def with_library(self) -> str:
        """The file's new text. A part with no options of its own takes the decoder's."""
        data = deepcopy(self._data)
        data["model"]["decoder"].setdefault("session_options", {})
        for options in _session_options(data):
            options["custom_ops_library"] = LIBRARY
        return json.dumps(data, indent=4) + "\n"


def _session_options(data: Any) -> list[Any]:
    return [part["session_options"] for part in _parts(data["model"]) if "session_options" in part]


def _parts(item: Any) -> Iterator[dict[str, Any]]:
    """Every object in it, such as the decoder, an encoder or a stage of a pipeline."""
    if isinstance(item, dict):
        yield item
    for inner in (
        item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
    ):
        yield from _parts(inner)
