"""`fuse` and its result, and the calls for OpenVINO, which import it only when called."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusion_pass import folders, pipeline
from fusion_pass.errors import ModelError, OptionError, SaveError
from fusion_pass.formats.choice import output_for
from fusion_pass.formats.sources import ModelSource, folder_of, name_of
from fusion_pass.progress import Progress, silent
from fusion_pass.report import Report
from fusion_pass.verify.given import Inputs


class Result:
    """A fused model and the report on it."""

    def __init__(self, model: Any, report: Report, source: ModelSource) -> None:
        self.report, self._is_folder = report, isinstance(model, folders.FolderOutput)
        self._output = model if self._is_folder else output_for(model, source)

    @property
    def model(self) -> Any:
        """The fused model: an `onnx.ModelProto`, or an `openvino.Model` for OpenVINO's targets.

        For ONNX this reads any external weights into memory; `save` does not. A folder's
        result has no one model, and raises OptionError.
        """
        return self._output.model()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, making its folder if need be.

        ONNX's external weights go to "PATH.data", and those of "NAME.xml" to "NAME.bin". If this
        fails or is interrupted, the source and any older file at `path` are still whole.

        A folder's result is saved as a folder: a new or empty one, an older result, or the source.
        """
        if not isinstance(path, str | os.PathLike):
            raise SaveError(f"expected a path to save to, not {type(path).__name__}")
        if os.fspath(path).endswith(("/", os.sep)) and not self._is_folder:
            raise SaveError(f"{path}: is a folder; name the file to write")
        self._output.save(Path(path))


def fuse(
    model: ModelSource,
    target: str | None = None,
    softmax_precision: str | Mapping[str, str] = "fp32",
    inputs: Inputs | None = None,
    verify: bool = True,
    *,
    tolerance: float = pipeline.DEFAULT_TOLERANCE,
    device: str | None = None,
    unspecified_padding: bool = False,
    cache: str | None = None,
    pack: bool = True,
) -> Result:
    """Rewrites each attention in a model into one fused op. The caller's model is not changed.

    Args:
        model: The path of an ONNX or IR file, or of a folder with some; an `onnx.ModelProto`; or
            an `openvino.Model`.
        target: What to write: "native" (the default for ONNX), "onnx", "ort", "openvino" (the
            default for IR), "openvino-cpu" or "openvino-gpu".
        softmax_precision: "fp32", "fast", "bf16", "fp16", "int8" or "auto". A dict sets it for the
            sites whose names match its keys, which may hold wildcards; the last match wins.
        inputs: What to verify on: a dict of arrays, a list of such dicts, or an .npz file.
            The default is generated inputs of several lengths, padded on either side.
        verify: Whether to check each site, and the whole model, against the source.
        tolerance: How far "auto" may move an output, relative to its largest value.
        device: The OpenVINO device that checks the fused model. The default is the CPU.
        unspecified_padding: Lets the outputs at padded positions change. "native" and
            "openvino-cpu" then skip the padded tokens and give zeros there; "onnx" and "ort" can
            use their causal forms.
        cache: "in-place" lets a plain decoder keep each past and its present in one buffer.
        pack: Whether those two skip the padded tokens wherever that changes no output. Turn it off
            if shapes must not depend on the data, as in a CUDA graph.

    Raises:
        ModelError: The model or the inputs cannot be read.
        OptionError: An argument is invalid.
        MismatchError: Verification found a real difference.
    """
    options = pipeline.Options(
        target,
        softmax_precision,
        inputs,
        verify,
        tolerance,
        device,
        unspecified_padding,
        cache,
        pack,
    )
    return fuse_with(model, options)


def fuse_with(model: ModelSource, options: pipeline.Options, progress: Progress = silent) -> Result:
    if root := folder_of(model):
        return Result(*folders.run(root, options, progress), model)
    return Result(*pipeline.run(model, options, progress), model)


def compile_openvino(
    model: ModelSource, device: str = "CPU", config: Mapping[Any, Any] | None = None
) -> Any:
    """A plain `openvino.CompiledModel` for the output of any target, or for an unfused model.

    The target openvino-cpu runs our kernel on the CPU, and our other ops run our OpenCL kernel on a
    GPU. On any other device they run as ordinary ops.

    Args:
        model: The path of an IR or ONNX file, an `openvino.Model` or an `onnx.ModelProto`.
        device: As for `Core.compile_model`.
        config: Likewise. With our kernel on a GPU, CACHE_DIR is ignored with a warning.
    """
    from fusion_pass.formats.openvino.compile import compile_owned
    from fusion_pass.formats.openvino.read import read

    own, _ = read(model)
    try:
        return compile_owned(own, device, {} if config is None else config)
    except ModelError as error:
        raise ModelError(f"{name_of(model)}: {error}") from error


def register_openvino(core: Any) -> None:
    """Lets an `openvino.Core` read the target openvino-cpu's files, and run them on our kernel.

    Raises:
        MissingRuntimeError: The extension for this release of OpenVINO cannot be built or loaded.
    """
    from fusion_pass.formats.openvino.cpu.layer import register

    if not hasattr(core, "add_extension"):
        raise OptionError(f"expected an openvino.Core, not {type(core).__name__}")
    register(core)
