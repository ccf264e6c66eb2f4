"""What a user may pass as a model, and which format it is in."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

_XML = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*<(\?xml|net\b|!--)")


class OpenVinoModel(Protocol):
    """Stands for openvino.Model, which may not be installed."""

    def get_ordered_ops(self) -> Any: ...


ModelSource: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | ir.Model | OpenVinoModel"


def name_of(model: ModelSource) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"


def folder_of(model: ModelSource) -> Path | None:
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(model)  # noqa: PTH112
    return Path(name_of(model)) if is_folder else None


def weights_file(model: Path) -> Path:
    """Where IR keeps its weights."""
    return model.with_suffix(".bin")


def is_openvino(model: ModelSource) -> bool:
    """A file counts by what it holds, not by its name."""
    if isinstance(model, str | os.PathLike):
        with suppress(OSError, ValueError), Path(model).open("rb") as file:
            head = file.read(256).replace(b"\0", b"")
            return bool(_XML.match(head)) and b"html" not in head.lower()
        return False
    module = sys.modules.get("openvino")
    return module is not None and isinstance(model, (module.Model, module._pyopenvino.Model))


def entry(path: ModelSource) -> tuple[str, str] | None:
    """The folder and the name of a file, which may itself be a link."""
    if not isinstance(path, str | os.PathLike):
        return None
    return os.path.realpath(Path(path).parent), Path(path).name
