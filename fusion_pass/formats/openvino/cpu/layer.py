"""Puts the extension's op, which can run, in the place of Python's, which cannot."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from fusion_pass.errors import MissingRuntimeError
from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.cpu.extension import extension_path
from fusion_pass.formats.openvino.op import FusionPassSDPA, expand
from fusion_pass.formats.openvino.package import OvModel, Port, cause, ov
from fusion_pass.op import stored
from fusion_pass.op.attention import Attention


def register(core: Any) -> None:
    path = extension_path()
    try:
        core.add_extension(str(path))
    except RuntimeError as error:
        raise MissingRuntimeError(
            f"{path}: OpenVINO cannot load it: {cause(error)}; delete it to have it built again"
        ) from error


@cache
def _runtime(path: Path) -> tuple[Any, Any]:
    """A core that knows the extension's op, as reading from a cache needs, and a factory of it."""
    register(core := ov.Core())
    factory = ov.utils.node_factory.NodeFactory()
    factory.add_extension(path)
    return core, factory


def with_kernel(model: OvModel) -> Any:
    """Changes the model, and returns the core that is to compile it."""
    core, factory = _runtime(extension_path())

    def call(build: Builder, attention: Attention[Port]) -> list[Port]:
        attributes = {"op_version": str(stored.VERSION), **stored.encode(attention)}
        node = factory.create(FusionPassSDPA.__name__, [*attention.inputs.values()], attributes)
        build.named(node, "SDPA")
        return list(node.outputs())

    expand(model, call)
    return core
