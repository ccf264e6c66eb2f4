"""Fuses MatMul-Softmax-MatMul attention into one op, and runs it on our own kernel.

result = fusion_pass.fuse("model.onnx")
print(result.report)
result.save("fused.onnx")
session = fusion_pass.ort_session("fused.onnx")
"""

from importlib import import_module

from fusion_pass.errors import (
    FusionPassError,
    MismatchError,
    MissingRuntimeError,
    ModelError,
    OptionError,
    SaveError,
)

TYPE_CHECKING = False  # as typing's, which is slow to import
if TYPE_CHECKING:
    from fusion_pass.api import Result, compile_openvino, fuse, register_openvino
    from fusion_pass.formats.onnx.sessions import ort_options, ort_session
    from fusion_pass.ir_pass import FuseAttentionPass
    from fusion_pass.kernels.library import library_path
    from fusion_pass.report import Report

# These are imported on first use, so that the command is ready for Ctrl-C before NumPy loads.
_HOMES = {
    "FuseAttentionPass": "ir_pass",
    "Report": "report",
    "Result": "api",
    "compile_openvino": "api",
    "fuse": "api",
    "library_path": "kernels.library",
    "ort_options": "formats.onnx.sessions",
    "ort_session": "formats.onnx.sessions",
    "register_openvino": "api",
}

__all__ = [
    "FuseAttentionPass",
    "FusionPassError",
    "MismatchError",
    "MissingRuntimeError",
    "ModelError",
    "OptionError",
    "Report",
    "Result",
    "SaveError",
    "compile_openvino",
    "fuse",
    "library_path",
    "ort_options",
    "ort_session",
    "register_openvino",
]


def __getattr__(name: str) -> object:
    if name in ("api", "ir_pass", "report"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
