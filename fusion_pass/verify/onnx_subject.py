"""An ONNX model under verification."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import onnx

from fusion_pass.errors import MismatchError, ModelError
from fusion_pass.graph.onnx_save import weight_bytes
from fusion_pass.graph.view import Value
from fusion_pass.op.onnx import with_precisions
from fusion_pass.runtime.ort import Runner
from fusion_pass.verify import memory
from fusion_pass.verify import onnx_variants as variants
from fusion_pass.verify.subject import Run


def require_optimisable(fused: onnx.ModelProto, source: onnx.ModelProto) -> None:
    """The other checks leave ONNX Runtime's optimiser off, and it has faults of its own."""

    def failure(proto: onnx.ModelProto) -> ModelError | None:
        try:
            Runner(proto, optimize=True, library=False)
        except ModelError as error:
            return error
        return None

    if memory.fits(weight_bytes(fused)) and (error := failure(fused)) and not failure(source):
        raise MismatchError(f"with its optimisations on, and unlike the source, {error}")


@dataclass(frozen=True)
class OnnxSubject:
    proto: onnx.ModelProto
    library: bool  # whether fused ops run on our kernel, or as their function body
    on_cuda: bool = False

    def output_names(self) -> list[str]:
        return [value.name for value in self.proto.graph.output]

    def weight_bytes(self) -> int:
        return weight_bytes(self.proto)

    def has_halves(self) -> bool:
        return variants.has_halves(self.proto)

    def runner(self) -> Run:
        cuda = {"use_tf32": 0} if self.on_cuda else None
        return Runner(variants.as_specified(self.proto), library=self.library, cuda=cuda)

    def widened(self) -> OnnxSubject:
        return replace(self, proto=variants.widened(self.proto))

    def exposing(self, names: Iterable[str]) -> OnnxSubject:
        return replace(self, proto=variants.exposing(self.proto, names))

    def nudged(self, values: Iterable[Value]) -> OnnxSubject:
        return replace(self, proto=variants.nudged(self.proto, values))

    def with_precisions(self, modes: Mapping[str, str]) -> OnnxSubject:
        return replace(self, proto=with_precisions(self.proto, modes))
