"""`fuse`, and the result that it returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import onnx

from fusion_pass import pipeline
from fusion_pass.errors import SaveError
from fusion_pass.graph.onnx_load import ModelSource, copy, extent, external_tensors, inline
from fusion_pass.graph.onnx_save import save
from fusion_pass.report import Report
from fusion_pass.verify.given import Inputs


class Result:
    """A fused model and the report on it."""

    def __init__(self, proto: onnx.ModelProto, report: Report, source: ModelSource) -> None:
        self.report = report
        self._proto = proto
        self._source = None if isinstance(source, onnx.ModelProto) else _place(Path(source))
        self._source_weights = {extent(tensor).path for tensor in external_tensors(proto)}

    @property
    def model(self) -> onnx.ModelProto:
        """The fused model. This reads any external weights into memory; `save` does not."""
        if next(external_tensors(self._proto), None) is not None:
            proto = copy(self._proto)
            for tensor in list(external_tensors(proto)):
                inline(tensor)
            self._proto = proto
        return self._proto

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, making its folder if need be. External weights go to "PATH.data".

        If this fails or is interrupted, the source and any older file at `path` are still whole.
        """
        path = Path(path)
        in_place = _place(path) == self._source
        if _place(path) in self._source_weights:
            raise SaveError(f"{path}: holds the source's weights; choose another name")
        saved = save(self._proto, path, keep=() if in_place else self._source_weights)
        if in_place and next(external_tensors(self._proto), None) is not None:
            self._proto = saved  # the weights that it pointed at may be gone


def _place(path: Path) -> Path:
    """The directory entry that a path names, which may be a link."""
    return path.parent.resolve() / path.name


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
