"""Puts our OpenCL kernel in the place of an op, as a custom layer of the GPU plugin."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

from fusion_pass.errors import OptionError, brief
from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.gpu import tiles as tiling
from fusion_pass.formats.openvino.gpu.buckets import bucketed, cut
from fusion_pass.formats.openvino.gpu.source import ACCEPTS, ENTRY, SIZES, kernel_source, work_size
from fusion_pass.formats.openvino.layouts import merge_heads, split_heads, with_four_axes
from fusion_pass.formats.openvino.op import expand, logical_sizes, output_sizes, partial_shape
from fusion_pass.formats.openvino.package import OvModel, OvNode, Port, ov
from fusion_pass.formats.openvino.types import dimensions
from fusion_pass.op.attention import Attention, Layout, Operand
from fusion_pass.op.features import require


@dataclass(frozen=True)
class Variant:
    """The kernel with one set of features and tile sizes."""

    attention: Attention[int]  # its tensors are the numbers of the kernel's inputs
    source: str
    work_size: str
    items: int

    @property
    def name(self) -> str:
        return f"FusionPassSDPA_{hashlib.sha256(self.source.encode()).hexdigest()[:16]}"

    @property
    def inputs(self) -> int:
        return 1 + len(self.attention.inputs)


class Kernels:
    """The variants that one model needs on one device."""

    def __init__(self, limits: tiling.Limits) -> None:
        self._limits = limits
        self.variants: dict[Variant, type] = {}
        self._nodes: list[OvNode] = []

    def call(self, build: Builder, attention: Attention[Port]) -> Port:
        """Computes the attention: pads its inputs, runs the kernel, and cuts the padding off."""
        require(attention, ACCEPTS, "the OpenCL kernel")
        query, key, value = (
            Operand(split_heads(build, x), Layout(x.layout.order)) for x in attention.matrices
        )
        plain = replace(attention, query=query, key=key, value=value)
        plain = replace(plain, output=Layout(attention.output.order))
        plain = plain.map(lambda x: with_four_axes(build, x))
        variant = self._variant(plain)
        if variant not in self.variants:
            self.variants[variant] = _op_class(variant, self._nodes)
        padded = bucketed(build, plain)
        inputs = [*padded.tensors[:SIZES], padded.sizes, *padded.tensors[SIZES:]]
        # The plugin copies the node's name into the source, so it must be one of ours.
        output = build.named(self.variants[variant](inputs), "SDPA")
        output = cut(build, output, plain.output.order.index("s"), padded.queries)
        return merge_heads(build, output, attention.output)

    def _variant(self, attention: Attention[Port]) -> Variant:
        sizes = attention.map(dimensions)
        depth, width = (logical_sizes(x)[3] for x in (sizes.query, sizes.value))
        tiles = tiling.choose(self._limits, depth, width, len(attention.extras))
        numbers = (number for number in count() if number != SIZES)
        numbered = attention.map(lambda _: next(numbers))
        source = kernel_source(numbered, tiles, self._limits)
        return Variant(numbered, source, work_size(numbered, tiles), tiles.items)

    def release(self) -> None:
        """OpenVINO never frees an op written in Python, so those of a model that has been
        compiled let go of their inputs, and with them of the weights."""
        for node in self._nodes:
            node.set_arguments([])

    def write(self, folder: Path, other: str | None = None) -> Path:
        """The plugin's CONFIG_FILE. It takes only one, so ours repeats the layers of an `other`."""
        layers = _layers_of(Path(other), folder) if other else []
        for variant in self.variants:
            (folder / f"{variant.name}.cl").write_text(variant.source, "utf-8")
            layers.append(_layer(variant))
        path = folder / "kernels.xml"
        path.write_bytes(b"\n".join(map(ElementTree.tostring, layers)))
        return path


@contextmanager
def kernels_in(model: OvModel, limits: tiling.Limits) -> Iterator[Kernels]:
    """Replaces the model's ops by calls of the kernel. The model is of no use afterwards."""
    kernels = Kernels(limits)
    try:
        expand(model, lambda build, attention: [kernels.call(build, attention)])
        yield kernels
    finally:
        kernels.release()


def _op_class(variant: Variant, instances: list[OvNode]) -> type:
    """The plugin finds a kernel by the op's type, which OpenVINO takes from the name of a class."""

    def initialise(self: OvNode, inputs: Sequence[Port]) -> None:
        ov.Op.__init__(self, self, list(inputs))
        instances.append(self)

    def infer(self: OvNode) -> None:
        sizes = variant.attention.map(lambda number: dimensions(self.input(number)))
        shape = partial_shape(sizes.output.stored(output_sizes(sizes, padded=True)))
        self.set_output_type(0, self.get_input_element_type(0), shape)

    members = {"__init__": initialise, "validate_and_infer_types": infer}
    return type(ov.Op)(variant.name, (ov.Op,), members)  # type: ignore[no-any-return]


def _layer(variant: Variant) -> ElementTree.Element:
    add = ElementTree.SubElement
    layer = ElementTree.Element("CustomLayer", name=variant.name, type="SimpleGPU", version="1")
    add(add(layer, "Kernel", entry=ENTRY), "Source", filename=f"{variant.name}.cl")
    buffers = add(layer, "Buffers")
    ports = [("input", port) for port in range(variant.inputs)] + [("output", 0)]
    for argument, (kind, port) in enumerate(ports):
        indices = {"arg-index": str(argument), "port-index": str(port)}
        # An output then takes input 0's format. Naming one would add a copy.
        add(buffers, "Tensor", indices, type=kind, format="BFYX" if kind == "input" else "ANY")
    add(layer, "CompilerOptions", options="-cl-std=CL1.2")
    add(layer, "WorkSizes", {"global": f"{variant.work_size},1,1", "local": f"{variant.items},1,1"})
    return layer


def _layers_of(path: Path, folder: Path) -> list[ElementTree.Element]:
    """Such a file has a root element for each layer, and names sources from its own folder."""
    try:
        text = path.read_text("utf-8-sig")
        text = text.partition("?>")[2] if text.lstrip().startswith("<?xml") else text
        root = ElementTree.fromstring(f"<layers>{text}</layers>")
    except (OSError, ValueError, ElementTree.ParseError) as error:
        raise OptionError(f"CONFIG_FILE {path}: cannot read it: {brief(error)}") from error
    for source in root.iter("Source"):
        own = path.resolve().parent / source.get("filename", "")
        source.set("filename", os.path.relpath(own, folder.resolve()))
    return list(root)
