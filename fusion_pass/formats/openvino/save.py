"""Writes OpenVINO IR so that a failure leaves any older model at the path whole."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from fusion_pass.errors import SaveError, brief
from fusion_pass.formats.files import uninterrupted
from fusion_pass.formats.openvino.package import OvModel, cause, ov
from fusion_pass.formats.sources import is_openvino, weights_file


def save(model: OvModel, path: Path) -> None:
    """The weights go to the same name with ".bin", in the types that they have."""
    if path.suffix != ".xml":
        raise SaveError(f"{path}: the name of an OpenVINO model must end in .xml")
    weights = weights_file(path)
    try:
        if folder := next((x for x in (path, weights) if x.is_dir()), None):
            raise SaveError(f"{folder}: is a folder; name the file to write")
        if os.path.lexists(weights) and not is_openvino(path):
            raise SaveError(
                f'{path}: "{weights.name}" is there already, and belongs to no OpenVINO model '
                "of this name; choose another name"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fusion-pass-", dir=path.parent) as scratch:
            new = Path(scratch, "new.xml")
            ov.save_model(model, new, compress_to_fp16=False)
            for written, final in ((new, path), (weights_file(new), weights)):
                _settle(written, final)
            with uninterrupted():
                _swap(new, path)
    except OSError as error:
        raise SaveError(f"{path}: cannot write it: {brief(error)}") from error
    except RuntimeError as error:
        raise SaveError(f"{path}: cannot write it: {cause(error)}") from error


def _settle(written: Path, final: Path) -> None:
    with written.open("rb") as file:
        os.fsync(file.fileno())
    if final.exists():
        written.chmod(final.stat().st_mode & 0o777)


def _swap(new: Path, path: Path) -> None:
    """IR implies its weights' name, so two files must change. They are renamed, never rewritten,
    which also keeps a source that is mapped into memory intact."""
    weights, older = weights_file(path), new.with_name("older.bin")
    had_weights = os.path.lexists(weights)
    if had_weights:
        weights.replace(older)
    try:
        weights_file(new).replace(weights)
        new.replace(path)
    except OSError:
        if had_weights:
            older.replace(weights)
        else:
            weights.unlink(missing_ok=True)
        raise
