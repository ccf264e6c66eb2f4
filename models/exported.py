"""Real exports, stored without their weights. `python -m tools.export_models` regenerates them.

They come from randomly initialised models, so nothing is lost by drawing the weights again.
"""

from __future__ import annotations

import lzma
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

FOLDER = Path(__file__).with_name("exports")
SUFFIX = ".onnx.xz"
_MARK = "weights dropped; standard deviation "


def names() -> list[str]:
    return sorted(path.name.removesuffix(SUFFIX) for path in FOLDER.glob(f"*{SUFFIX}"))


def store(name: str, model: onnx.ModelProto) -> None:
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        # Stored masks and position tables have few distinct values, and must stay as they are.
        if array.dtype.kind == "f" and array.size > 128 and len(np.unique(array)) > array.size // 4:
            deviation = f"{_MARK}{array.astype(np.float64).std():.3g}"
            tensor.CopyFrom(
                onnx.TensorProto(
                    name=tensor.name,
                    dims=tensor.dims,
                    data_type=tensor.data_type,
                    doc_string=deviation,
                )
            )
    for item in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        item.ClearField("metadata_props")  # stack traces, with the exporting machine's paths
    for node in model.graph.node:
        node.ClearField("doc_string")
    (FOLDER / f"{name}{SUFFIX}").write_bytes(lzma.compress(model.SerializeToString(), preset=9))


def load(name: str) -> onnx.ModelProto:
    model = onnx.ModelProto.FromString(lzma.decompress((FOLDER / f"{name}{SUFFIX}").read_bytes()))
    rng = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string.startswith(_MARK):
            array = rng.normal(0, float(tensor.doc_string.removeprefix(_MARK)), tuple(tensor.dims))
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(numpy_helper.from_array(array.astype(dtype), tensor.name))
    return model
