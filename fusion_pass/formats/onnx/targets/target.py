"""What a target for ONNX models provides."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

import onnx_ir as ir

from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import Node
from fusion_pass.match.site import Masks, Site


@dataclass(frozen=True)
class Lowered:
    op: ir.Node
    notes: list[str] = field(default_factory=list)  # for the site's entry in the report


class OnnxTarget(Protocol):
    """It is made for one model."""

    accepts: frozenset[str]  # the features of the op that it knows
    masks: Masks
    runs_our_kernel: bool

    def obstacle(self, site: Site) -> str | None:
        """Why it cannot take a site, if it cannot."""

    def is_dense(self, site: Site) -> bool: ...

    def is_settled(self, anchor: Node) -> bool:
        """Whether a node is what the target would write."""

    def unspecified(self, site: Site) -> Recipe | None:
        """A tensor like the site's result, with NaN where the fused model may differ, else 0."""

    def lower(self, editor: Editor, site: Site) -> Lowered:
        """Adds the op beside the nodes that it is to replace, and binds the site's result."""

    def define_ops(self, editor: Editor) -> None:
        """Runs once, after every site is lowered."""

    def complete(self, model: ir.Model) -> None:
        """Whatever else a model, or an excerpt of it, needs in order to hold the ops."""

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
        """As `Draft.model_notes`."""
