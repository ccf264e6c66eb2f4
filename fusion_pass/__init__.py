"""Fuses MatMul-Softmax-MatMul attention into one op, and runs it on our own kernel.

result = fusion_pass.fuse("model.onnx")
print(result.report)
result.save("fused.onnx")
session = fusion_pass.ort_session("fused.onnx")
"""

from fusion_pass.api import Result, fuse
from fusion_pass.errors import (
    FusionPassError,
    MismatchError,
    MissingRuntimeError,
    ModelError,
    OptionError,
    SaveError,
)
from fusion_pass.ir_pass import FuseAttentionPass
from fusion_pass.report import Report
from fusion_pass.runtime.library import library_path
from fusion_pass.runtime.openvino import compile_openvino
from fusion_pass.runtime.ort import ort_session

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
    "ort_session",
]
