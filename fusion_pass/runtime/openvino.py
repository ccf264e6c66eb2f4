"""`compile_openvino`. OpenVINO itself is imported only when this is called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusion_pass.errors import ModelError
from fusion_pass.graph.sources import ModelSource, name_of


def compile_openvino(
    model: ModelSource, device: str = "CPU", config: Mapping[Any, Any] | None = None
) -> Any:
    """A plain `openvino.CompiledModel` for the output of any target, or for an unfused model.

    On a GPU, our op runs on our OpenCL kernel. On any other device it runs as ordinary ops.

    Args:
        model: The path of an IR or ONNX file, an `openvino.Model` or an `onnx.ModelProto`.
        device: As for `Core.compile_model`.
        config: Likewise. With our kernel on a GPU, CACHE_DIR is ignored with a warning.
    """
    from fusion_pass.runtime.ov_compile import compile_owned
    from fusion_pass.runtime.ov_read import read

    own, _ = read(model)
    try:
        return compile_owned(own, device, {} if config is None else config)
    except ModelError as error:
        raise ModelError(f"{name_of(model)}: {error}") from error
