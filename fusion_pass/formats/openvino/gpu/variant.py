"""One build of the OpenCL kernel, and the op that stands for it in a model."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from fusion_pass.errors import ModelError
from fusion_pass.formats.openvino.gpu.source import SHARE_EXTRA, Role, input_count
from fusion_pass.formats.openvino.op import Sizes, logical_sizes, output_sizes, partial_shape
from fusion_pass.formats.openvino.package import OvNode, Port, ov
from fusion_pass.formats.openvino.types import dimensions
from fusion_pass.op.attention import Attention

_LEAST_SHARE = 256  # keys; fewer would not repay a second launch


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

    @property
    def shares_input(self) -> int | None:
        return self.inputs - 1 if self.role is Role.SECOND else None


def op_class(variant: Variant, instances: list[OvNode]) -> type:
    """The plugin finds a kernel by the op's type, which OpenVINO takes from the name of a class.

    A bundle's extension.cpp has the same rules for the shapes.
    """

    probes: dict[Hashable, OvNode] = {}

    def initialise(self: OvNode, inputs: Sequence[Port]) -> None:
        ov.Op.__init__(self, self, list(inputs))
        if not _is_probe(inputs):
            instances.append(self)

    def clone(self: OvNode, inputs: Sequence[Port]) -> OvNode:
        if not _is_probe(inputs):
            return type(self)(inputs)
        key = (
            get_ident(),
            *((x.get_element_type().to_string(), str(x.partial_shape)) for x in inputs),
        )
        if key not in probes:
            probes[key] = type(self)(inputs)
        return probes[key]

    def infer(self: OvNode) -> None:
        sizes = variant.attention.map(lambda number: dimensions(self.input(number)))
        shape = output_sizes(sizes, padded=True)
        _require_fit(sizes, shape)
        if variant.role is Role.FIRST:
            keys = logical_sizes(sizes.key)[2]
            self.set_output_type(0, ov.Type.f32, _shares(shape, keys, variant.enough_shares))
        else:
            shape = sizes.output.stored(shape)
            self.set_output_type(0, self.get_input_element_type(0), partial_shape(shape))

    members = {
        "__init__": initialise,
        "validate_and_infer_types": infer,
        "clone_with_new_inputs": clone,
    }
    return type(ov.Op)(variant.name, (ov.Op,), members)  # type: ignore[no-any-return]


def _is_probe(inputs: Sequence[Port]) -> bool:
    """At each change of shapes, the plugin copies an op onto new Parameters to learn its output's.
    OpenVINO never frees those copies, so each is used again."""
    return all(isinstance(x.get_node(), ov.op.Parameter) for x in inputs)


def _require_fit(sizes: Attention[Any], output: Sizes) -> None:
    """The kernel cannot fail, and would read outside its tensors."""
    query, key, value = map(logical_sizes, sizes.matrices)
    others = [x for x in [*sizes.inputs.values()][3:] if x]
    heads = query[1]
    fit = [None in (query[3], key[3]) or query[3] == key[3]]
    fit += [not heads or n is None or (n > 0 and heads % n == 0) for n in (key[1], value[1])]
    fit += [output[n] is None or x[n] in (None, 1, output[n]) for x in others for n in (0, 1)]
    if not all(fit):
        raise ModelError("the batches, heads or head sizes of an attention's inputs do not agree")


def _shares(output: Sizes, keys: int | None, enough: int) -> Any:
    """Where the keys are not split there are none, so the plugin skips the launch.

    The second launch still needs memory to point at, which the plugin sets aside only for a shape
    with bounds. It asks again at run time, so these need not hold.
    """
    batch, heads, queries, width = output
    if batch is None or heads is None or queries is None or width is None or keys is None:
        return ov.PartialShape([ov.Dimension(0, 4)] * 4)
    count = share_count(batch * heads, queries, keys, enough)
    return ov.PartialShape([batch, heads, count, width + SHARE_EXTRA])


def share_count(heads: int, queries: int, keys: int, enough: int) -> int:
    """For each of a batch's heads; 0 if the keys are not split."""
    count = min(keys // _LEAST_SHARE, enough // max(heads, 1))
    return count if queries == 1 and count > 1 else 0
