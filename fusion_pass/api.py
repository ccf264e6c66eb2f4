"""`fuse`, and the result that it returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import onnx

from fusion_pass import pipeline
from fusion_pass.errors import ModelError, SaveError
from fusion_pass.graph.onnx_load import ModelSource, copy, external_tensors, inline, weight_files
from fusion_pass.graph.onnx_save import save
from fusion_pass.report import Report
from fusion_pass.verify.given import Inputs


class Result:
    """A fused model and the report on it."""

    def __init__(self, proto: onnx.ModelProto, report: Report, source: ModelSource) -> None:
        self.report = report
        self._proto = proto
        self._source = None if isinstance(source, onnx.ModelProto) else _entry(source)
        self._weights = {path: _version(path) for path in weight_files(proto)}

    @property
    def model(self) -> onnx.ModelProto:
        """The fused model. This reads any external weights into memory; `save` does not."""
        if weight_files(self._proto):
            self._require_same_weights()
            proto = copy(self._proto)
            for tensor in list(external_tensors(proto)):
                inline(tensor)
            self._proto = proto
        return self._proto

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, making its folder if need be. External weights go to "PATH.data".

        If this fails or is interrupted, the source and any older file at `path` are still whole.
        """
        if os.fspath(path).endswith(("/", os.sep)):
            raise SaveError(f"{path}: is a folder; name the file to write")
        self._require_same_weights()
        save(self._proto, Path(path), share_weights=_entry(path) == self._source)

    def _require_same_weights(self) -> None:
        for path in weight_files(self._proto):
            if _version(path) != self._weights[path]:
                raise ModelError(f"{path}: the weights have changed since the model was fused")


def _entry(path: str | os.PathLike[str]) -> tuple[str, str]:
    """The folder and the name of a file, which may itself be a link."""
    return os.path.realpath(Path(path).parent), Path(path).name


def _version(path: Path) -> tuple[int, ...] | None:
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def fuse(
    model: ModelSource,
    target: str | None = None,
    softmax_precision: str | Mapping[str, str] = "fp32",
    inputs: Inputs | None = None,
    verify: bool = True,
    *,
    tolerance: float = pipeline.DEFAULT_TOLERANCE,
) -> Result:
    """Rewrites each attention in a model into one fused op. The caller's model is not changed.

    Args:
        model: The path of an ONNX file, or an `onnx.ModelProto`.
        target: What to write. None picks by the model's format; for ONNX that is "native".
        softmax_precision: "fp32", "fast", "bf16", "fp16" or "auto". A dict sets it for the sites
            whose names match its keys, which may hold wildcards; the last match wins.
        inputs: What to verify on: a dict of arrays, a list of such dicts, or an .npz file.
            The default is generated inputs of several lengths, padded on either side.
        verify: Whether to check each site, and the whole model, against the source.
        tolerance: How far "auto" may move an output, relative to its largest value.

    Raises:
        ModelError: The model or the inputs cannot be read.
        OptionError: An argument is invalid.
        MismatchError: Verification found a real difference.
    """
    options = pipeline.Options(target, softmax_precision, inputs, verify, tolerance)
    return Result(*pipeline.run(model, options), model)
