"""Reads a model's folder, as Hugging Face, optimum, sentence-transformers and GenAI lay it out."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from fusion_pass.errors import ModelError, brief
from fusion_pass.formats import genai
from fusion_pass.formats.sources import is_openvino
from fusion_pass.formats.staging import Kind

FUSED_FOLDER = Kind("a folder that fusion-pass wrote", "fusion_pass.json")
_CONFIGS = (genai.CONFIG, "config.json", "modules.json")


@dataclass(frozen=True)
class Folder:
    """The paths in it are relative to the root."""

    root: Path
    files: list[Path]
    models: list[Path]
    genai: genai.Config | None


def read_folder(root: Path) -> Folder:
    """Hidden folders, such as .git, and fused folders inside it are no part of it."""
    try:
        files = _files(root)
        configs = {x: _json(root / x) for x in _CONFIGS if Path(x) in files}
        config = genai.Config(root, configs[genai.CONFIG]) if genai.CONFIG in configs else None
        named = config.models if config else []
        models = [name for name in files if name in named or _is_model(root / name)]
    except OSError as error:
        raise ModelError(f"{error.filename or root}: cannot read it: {brief(error)}") from error
    if not models:
        raise ModelError(
            f"{root}: holds no ONNX or OpenVINO model; `optimum-cli export onnx` makes one"
        )
    return Folder(root, files, models, config)


def _files(root: Path) -> list[Path]:
    def fail(error: OSError) -> NoReturn:
        raise error

    found = []
    for parent, folders, names in os.walk(root, onerror=fail, followlinks=True):
        shown = (x for x in folders if not x.startswith("."))
        folders[:] = [x for x in shown if not Path(parent, x, FUSED_FOLDER.manifest).exists()]
        for path in (Path(parent, name) for name in names if name != FUSED_FOLDER.manifest):
            if not path.is_file():
                raise ModelError(f"{path}: is a broken link, or no ordinary file")
            found.append(path.relative_to(root))
    return sorted(found)


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path}: is not valid JSON: {error}") from error


def _is_model(path: Path) -> bool:
    """IR with no attention, such as a tokenizer's, may need extensions just to be read."""
    if path.name.startswith("."):
        return False
    if path.suffix.lower() == ".xml" and is_openvino(path):
        text = path.read_bytes().lower()
        return b'"softmax"' in text or b'"scaleddotproductattention"' in text
    return path.suffix.lower() == ".onnx"
