"""One build of the OpenCL kernel, and the op that stands for it in a model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from fusion_pass.formats.openvino.gpu.source import SHARE_EXTRA, Role, input_count
from fusion_pass.formats.openvino.op import Sizes, logical_sizes, output_sizes, partial_shape
from fusion_pass.formats.openvino.package import OvNode, Port, ov
from fusion_pass.formats.openvino.types import dimensions
from fusion_pass.op.attention import Attention

LEAST_SHARE = 256  # keys; fewer would not repay a second launch


@dataclass(frozen=True)
class Variant:
    """The kernel with one set of features and tile sizes."""

    attention: Attention[int]  # its tensors are the numbers of the kernel's inputs
    source: str
    work_size: str
    items: int
    role: Role
    enough_shares: int  # over all the heads of a batch, to keep the device busy
    reshaped: tuple[int, ...]  # the inputs that are views

    @property
    def name(self) -> str:
        text = f"{self.source}{self.reshaped}"
        return f"FusionPassSDPA_{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    @property
    def inputs(self) -> int:
        return input_count(self.attention, self.role)


def op_class(variant: Variant, instances: list[OvNode]) -> type:
    """The plugin finds a kernel by the op's type, which OpenVINO takes from the name of a class.

    A bundle's extension.cpp has the same rules for the shapes.
    """

    def initialise(self: OvNode, inputs: Sequence[Port]) -> None:
        ov.Op.__init__(self, self, list(inputs))
        instances.append(self)

    def infer(self: OvNode) -> None:
        sizes = variant.attention.map(lambda number: dimensions(self.input(number)))
        shape = output_sizes(sizes, padded=True)
        if variant.role is Role.FIRST:
            shape = _shares(shape, logical_sizes(sizes.key)[2], variant.enough_shares)
            self.set_output_type(0, ov.Type.f32, partial_shape(shape))
        else:
            shape = sizes.output.stored(shape)
            self.set_output_type(0, self.get_input_element_type(0), partial_shape(shape))

    members = {"__init__": initialise, "validate_and_infer_types": infer}
    return type(ov.Op)(variant.name, (ov.Op,), members)  # type: ignore[no-any-return]


def _shares(output: Sizes, keys: int | None, enough: int) -> Sizes:
    batch, heads, queries, width = output
    if batch is None or heads is None or queries is None or width is None or keys is None:
        return [None] * 4
    count = min(keys // LEAST_SHARE, enough // max(batch * heads, 1))
    if queries == 1 and count > 1:
        return [batch, heads, count, width + SHARE_EXTRA]
    return [min(batch * queries, 1), 1, 1, 1 + SHARE_EXTRA]  # the plugin skips an empty one
