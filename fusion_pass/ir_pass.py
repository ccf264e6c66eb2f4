"""The fusion as an onnx_ir pass."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from fusion_pass import pipeline
from fusion_pass.errors import OptionError
from fusion_pass.formats.choice import ONNX_TARGETS
from fusion_pass.formats.onnx.proto import external_tensors, inline
from fusion_pass.report import Report
from fusion_pass.verify.given import Inputs


class FuseAttentionPass(ir.passes.FunctionalPass):
    """Rewrites each attention into one fused op. The arguments and the errors are `fuse`'s.

    It needs a valid model, in any order and with or without shapes, and leaves that as it is. The
    new model is sorted, and shares the main graph's weights with it.

    Attributes:
        report: On the latest model; None before the first.
    """

    def __init__(
        self,
        target: str = "native",
        softmax_precision: str | Mapping[str, str] = "fp32",
        inputs: Inputs | None = None,
        verify: bool = True,
        *,
        tolerance: float = pipeline.DEFAULT_TOLERANCE,
        unspecified_padding: bool = False,
        cache: str | None = None,
        pack: bool = True,
    ) -> None:
        super().__init__()
        self.report: Report | None = None
        self._options = pipeline.Options(
            target,
            softmax_precision,
            inputs,
            verify,
            tolerance,
            None,
            unspecified_padding,
            cache,
            pack,
        )
        if target not in ONNX_TARGETS:
            raise OptionError(f"a pass writes ONNX: choose from {', '.join(ONNX_TARGETS)}")

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        proto, self.report = pipeline.run(model, self._options)
        weights = model.graph.initializers
        shared = {id(x): x for x in proto.graph.initializer if x.name in weights}
        for tensor in [x for x in external_tensors(proto) if id(x) not in shared]:
            inline(tensor)
        fused = ir.from_proto(proto)
        for name in (tensor.name for tensor in shared.values()):
            fused.graph.initializers[name].const_value = weights[name].const_value
        fused.graph.sort()
        return ir.passes.PassResult(fused, modified=self.report.fused > 0)
