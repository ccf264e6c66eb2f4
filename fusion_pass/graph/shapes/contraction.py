"""MatMul, Gemm, Einsum and their relatives, all read as one Einsum."""

from __future__ import annotations

from dataclasses import dataclass
from string import ascii_letters

from fusion_pass.graph.view import Node, Unknown, Value

PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum", "com.microsoft.FusedMatMul"})
_BROADCAST_LABELS = "".join(chr(0x3B1 + i) for i in range(24))  # no Einsum uses Greek


@dataclass(frozen=True)
class Contraction:
    """factor * einsum(labels[0], labels[1] -> result)"""

    operands: tuple[Value, Value]
    labels: tuple[str, str]
    result: str
    factor: float

    @property
    def summed(self) -> str:
        return "".join(sorted(set(self.labels[0] + self.labels[1]) - set(self.result)))


def contraction(node: Node) -> Contraction:
    if node.op == "Einsum" and len(node.inputs) != 2:
        raise Unknown(f"{node} does not have two operands")
    ranks = len(node.graph.shape(node[0])), len(node.graph.shape(node[1]))
    equation = node.attributes["equation"] if node.op == "Einsum" else _matmul(node, ranks)
    sides, arrow, result = equation.replace(" ", "").partition("->")
    parts = sides.split(",")
    if len(parts) != 2:
        raise Unknown(f"{node} has a malformed equation")
    if not arrow:
        result = "..." + "".join(c for c in sorted(ascii_letters) if sides.count(c) == 1)
    extras = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    spare = _BROADCAST_LABELS[: max(extras)]
    left, right = (
        part.replace("...", spare[len(spare) - extra :])
        for part, extra in zip(parts, extras, strict=True)
    )
    if (len(set(left)), len(set(right))) != ranks or (len(left), len(right)) != ranks:
        raise Unknown(f"{node} is not a plain product of two tensors")
    factor = float(node.attributes.get("alpha", 1.0))
    return Contraction((node[0], node[1]), (left, right), result.replace("...", spare), factor)


def _matmul(node: Node, ranks: tuple[int, int]) -> str:
    flag = node.attributes.get
    if flag("transBatchA") or flag("transBatchB"):
        raise Unknown(f"{node} transposes its batch axes")
    left = "k" if ranks[0] == 1 else "...km" if flag("transA") else "...mk"
    right = "k" if ranks[1] == 1 else "...nk" if flag("transB") else "...kn"
    return f"{left},{right}->...{'m' * (ranks[0] > 1)}{'n' * (ranks[1] > 1)}"
