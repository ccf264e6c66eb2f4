"""An ONNX model under verification."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import onnx

from fusion_pass.formats.onnx.op import has_packed_op, precisions, with_precisions
from fusion_pass.formats.onnx.save import weight_bytes
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.formats.onnx.verify import variants
from fusion_pass.formats.onnx.verify.padding import Padding
from fusion_pass.graph.view import Feed, Value
from fusion_pass.verify.subject import Run, Subject


@dataclass(frozen=True)
class OnnxSubject:
    proto: onnx.ModelProto
    library: bool  # whether fused ops run on our kernel, or as their function body
    on_cuda: bool = False
    optimize: bool = False
    padding: Padding | None = None  # where its outputs are to be taken as zeros

    def output_names(self) -> list[str]:
        return [value.name for value in self.proto.graph.output]

    def weight_bytes(self) -> int:
        return weight_bytes(self.proto)

    def has_halves(self) -> bool:
        return variants.has_halves(self.proto)

    def rounds_elsewhere(self) -> bool:
        """ONNX Runtime keeps a chain of 16-bit ops in float32, but rounds where packing cuts it."""
        return has_packed_op(self.proto)

    def runner(self) -> Run:
        run, padding = self._session(), self.padding
        return run if padding is None else lambda feed: padding.cleared(feed, run(feed))

    def _session(self) -> Runner:
        cuda = {"use_tf32": 0} if self.on_cuda else None
        proto = variants.as_specified(self.proto)
        shares = self.optimize and not variants.has_converted_inputs(proto)
        return Runner(
            proto, optimize=self.optimize, share_buffers=shares, library=self.library, cuda=cuda
        )

    def sharing_runner(self, presents: Mapping[str, str]) -> Run | None:
        runner = self._session()
        return None if runner.has_bf16 else partial(runner.sharing, presents)

    def may_try(self, feed: Feed) -> bool:
        return True

    def as_deployed(self) -> dict[str, Subject]:
        words, optimised = "with ONNX Runtime's optimisations on", replace(self, optimize=True)
        ways: dict[str, Subject] = {words: optimised}
        if self.library and not self.on_cuda and precisions(self.proto):
            ways[f"{words} and without our library"] = replace(optimised, library=False)
        return ways

    def widened(self) -> OnnxSubject:
        return replace(self, proto=variants.widened(self.proto))

    def computed_names(self) -> set[str]:
        return {name for node in self.proto.graph.node for name in node.output}

    def exposing(self, names: Iterable[str]) -> OnnxSubject:
        return replace(self, proto=variants.exposing(self.proto, names))

    def nudged(self, values: Iterable[Value]) -> OnnxSubject:
        return replace(self, proto=variants.nudged(self.proto, values))

    def with_precisions(self, modes: Mapping[str, str]) -> OnnxSubject:
        return replace(self, proto=with_precisions(self.proto, modes))
