"""Writes the GPU plugin's CONFIG_FILE, which declares custom layers."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from fusion_pass.errors import OptionError, brief
from fusion_pass.formats.openvino.gpu.source import ENTRY, SIZES
from fusion_pass.formats.openvino.gpu.variant import Variant


def write_config(variants: Iterable[Variant], folder: Path, other: str | None = None) -> Path:
    """The plugin takes only one such file, so ours repeats the layers of an `other`."""
    layers = _layers_of(Path(other), folder) if other else []
    for variant in variants:
        (folder / f"{variant.name}.cl").write_text(variant.source, "utf-8")
        layers.append(_layer(variant))
    path = folder / "kernels.xml"
    path.write_bytes(b"\n".join(map(ElementTree.tostring, layers)))
    return path


def _layer(variant: Variant) -> ElementTree.Element:
    add = ElementTree.SubElement
    layer = ElementTree.Element("CustomLayer", name=variant.name, type="SimpleGPU", version="1")
    add(add(layer, "Kernel", entry=ENTRY), "Source", filename=f"{variant.name}.cl")
    buffers = add(layer, "Buffers")
    ports = [("input", port) for port in range(variant.inputs)] + [("output", 0)]
    for argument, (kind, port) in enumerate(ports):
        indices = {"arg-index": str(argument), "port-index": str(port)}
        # Naming a format may add a copy. A Reshape's is plain, and an output takes input 0's.
        is_plain = kind == "output" or port in (*variant.reshaped, SIZES, variant.shares_input)
        add(buffers, "Tensor", indices, type=kind, format="ANY" if is_plain else "BFYX")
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
