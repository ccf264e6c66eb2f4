"""The names that we give to ops, nodes and tensors."""

from __future__ import annotations

from collections.abc import Iterable

DOMAIN, OP_TYPE = "fusion_pass", "SDPA"
NATIVE_OP = f"{DOMAIN}.{OP_TYPE}"  # in a view of an ONNX model
IR_OP = "extension.FusionPassSDPA"  # in a view of an OpenVINO model
INLINED = "fusion_pass_body"  # in the names of the body's tensors, which inlining keeps
OUR_OPS = (NATIVE_OP, IR_OP)  # in any view
PREFIX = f"{DOMAIN}/"  # of the nodes and tensors that we add


class Names:
    """Hands out names that a model does not use yet."""

    def __init__(self, taken: Iterable[str | None] = (), prefix: str = "") -> None:
        self._taken, self._prefix, self._count = set(taken), prefix, 0

    def fresh(self, stem: str) -> str:
        while (name := f"{self._prefix}{stem}_{self._count}") in self._taken:
            self._count += 1
        self._count += 1
        return name
