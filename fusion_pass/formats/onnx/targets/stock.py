"""What the targets `onnx` and `ort` share: each site becomes one node of a stock op."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.targets.target import Lowered
from fusion_pass.formats.onnx.view import standard_opset
from fusion_pass.graph.recipes.expressions import is_quadratic
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import HALVES, Node
from fusion_pass.lower.additive import ADDITIVE, cannot_be_added
from fusion_pass.lower.stock_call import StockCall
from fusion_pass.match.site import Masks, Site

INSTEAD = "the target native can fuse it"


@dataclass(frozen=True)
class StockNode:
    op: str
    inputs: Sequence[Recipe | None]
    attributes: Mapping[str, Any]
    output: str  # its spelling
    output_count: int = 1
    notes: list[str] = field(default_factory=list)


class StockTarget(ABC):
    runs_our_kernel = False
    accepts = ADDITIVE | {"softcap"}  # which `cannot_take` narrows
    domain: str

    def __init__(self, model: ir.Model, *, unspecified_padding: bool) -> None:
        self._opset, self._unspecified_padding = standard_opset(model), unspecified_padding
        self.masks = Masks.CHECKED if unspecified_padding else Masks.NAMED  # for the causal flag
        self._has_halves = False  # among the tensors of the sites so far

    @abstractmethod
    def keeps_halves(self, site: Site) -> bool:
        """Whether 16-bit tensors may reach the op as they are."""

    @abstractmethod
    def cannot_take(self, call: StockCall) -> str | None: ...

    @abstractmethod
    def node(self, call: StockCall) -> StockNode: ...

    @abstractmethod
    def is_settled(self, anchor: Node) -> bool: ...

    @abstractmethod
    def complete(self, model: ir.Model) -> None: ...

    @abstractmethod
    def model_notes(self, modes: Collection[str | None]) -> list[str]: ...

    def obstacle(self, site: Site) -> str | None:
        if self._opset < 9:
            return f"opset {self._opset} lacks ops that the mask needs; export at opset 9 or later"
        call = self._call(site)
        if what := cannot_be_added(call.attention.terms):
            return f"{what}, and the stock op can only add; {INSTEAD}"
        return self.cannot_take(call)

    def is_dense(self, site: Site) -> bool:
        inputs = self.node(call := self._call(site)).inputs
        mask = call.mask.added
        return bool(mask and is_quadratic(mask) and any(x and mask in x.walk() for x in inputs[3:]))

    def unspecified(self, site: Site) -> Recipe | None:
        return self._call(site).unspecified() if self._unspecified_padding else None

    def lower(self, editor: Editor, site: Site) -> Lowered:
        call, writer = self._call(site), editor.writer(site.anchor)
        node = self.node(call)
        self._has_halves |= site.result.dtype in HALVES
        inputs = [None if x is None else writer.write(x) for x in node.inputs]
        while inputs[-1] is None:
            inputs.pop()
        output = editor.builder(site.anchor.handle)(
            node.op, *inputs, domain=self.domain, output_count=node.output_count, **node.attributes
        )
        writer.bind(call.raw_output(node.output), output)
        writer.bind(site.result, writer.write(call.output(node.output)))
        op = output.producer()
        assert op is not None
        op.doc_string = site.anchor.name
        return Lowered(op, node.notes)

    def define_ops(self, editor: Editor) -> None:
        if self.domain:
            editor.model.opset_imports.setdefault(self.domain, 1)

    def _call(self, site: Site) -> StockCall:
        return StockCall(
            site,
            halves=self.keeps_halves(site),
            unspecified_padding=self._unspecified_padding,
            opset=self._opset,
        )
