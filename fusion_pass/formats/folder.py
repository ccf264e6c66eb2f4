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
_CONFIGS = ("config.json", "modules.json")


@dataclass(frozen=True)
class Folder:
    """The paths in it are relative to the root."""

    root: Path
    files: list[Path]
    models: list[Path]
    folders: list[Path]  # empty ones too
    genai: dict[Path, genai.Config]  # by the folder that each is in


def read_folder(root: Path) -> Folder:
    """Hidden folders, such as .git, and fused folders inside it are no part of it."""
    try:
        files, folders = _contents(root)
        for name in set(files).intersection(map(Path, _CONFIGS)):
            _json(root / name)  # which the host could not load either
        homes = (name.parent for name in files if name.name == genai.CONFIG)
        configs = {x: genai.Config(root / x, _json(root / x / genai.CONFIG)) for x in homes}
        named = [home / name for home, config in configs.items() for name in config.models]
        models = [name for name in files if name in named or _is_model(root / name)]
    except OSError as error:
        raise ModelError(f"{error.filename or root}: cannot read it: {brief(error)}") from error
    if not models:
        raise ModelError(
            f"{root}: is a directory that holds no ONNX or OpenVINO model; "
            "`optimum-cli export onnx` makes one"
        )
    return Folder(root, files, models, folders, configs)


def _contents(root: Path) -> tuple[list[Path], list[Path]]:
    """The files and the folders."""

    def fail(error: OSError) -> NoReturn:
        raise error

    found, parents = [], []
    for parent, folders, names in os.walk(root, onerror=fail, followlinks=True):
        parents.append(Path(parent).relative_to(root))
        shown = (x for x in folders if not x.startswith("."))
        folders[:] = [x for x in shown if not Path(parent, x, FUSED_FOLDER.manifest).exists()]
        for path in (Path(parent, name) for name in names if name != FUSED_FOLDER.manifest):
            if not path.is_file():
                raise ModelError(f"{path}: is a broken link, or no ordinary file")
            found.append(path.relative_to(root))
    return sorted(found), parents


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
