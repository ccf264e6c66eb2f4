"""The neutral description of one attention: what the matcher finds and every target lowers.

`T` is whatever stands for a tensor: a recipe in a graph, or a NumPy array in the reference.
docs/op.md specifies the meaning, and reference.py computes it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")
U = TypeVar("U")

Precision = Literal["fp32", "fast", "bf16", "fp16"]
MAX_TERMS = 8
ABSORBING = -1e30  # adding this to a score gives the same as putting it in the score's place


@dataclass(frozen=True)
class Layout:
    """How batch, heads, sequence and features (d) are stored. The features always come last."""

    order: str = "bhsd"
    merged_heads: int = 0  # if not 0, the tensor has three axes, the last being heads × features

    @property
    def to_logical(self) -> list[int]:
        """The Transpose that takes the stored axes to batch, heads, sequence and features."""
        return [self.order.index(axis) for axis in "bhsd"]

    def logical(self, shape: Sequence[Any], divide: Callable[[Any, int], Any]) -> list[Any]:
        """A stored shape as batch, heads, sequence and features."""
        heads = self.merged_heads
        split = [*shape[:2], heads, divide(shape[2], heads)] if heads else [*shape]
        return [split[axis] for axis in self.to_logical]

    @property
    def to_stored(self) -> list[int]:
        return ["bhsd".index(axis) for axis in self.order]


@dataclass(frozen=True)
class Operand(Generic[T]):
    tensor: T
    layout: Layout = Layout()


class Action(IntEnum):
    """What a term does with its fill value."""

    ADD = 0  # to the score of a key that is not kept
    REPLACE = 1  # the score of a key that is not kept
    FLOOR = 2  # raises every lower score to it


@dataclass(frozen=True)
class Term(Generic[T]):
    """One step between the scaled scores and the softmax.

    Query i's diagonal is i + offset, plus keys - queries if `from_end`. Key j is kept if `mask`
    holds and diagonal - left <= j <= diagonal + right. A kept score gains
    bias + slopes * (j - diagonal). The tensors broadcast against [batch, heads, queries, keys].
    """

    bias: T | None = None
    mask: T | None = None
    slopes: T | None = None
    offset: T | None = None
    left: int | None = None
    right: int | None = None
    from_end: bool = False
    absolute: bool = False  # the slopes multiply |j - diagonal|
    action: Action = Action.ADD
    fill: float = 0.0

    @property
    def tensors(self) -> tuple[T | None, ...]:
        return self.bias, self.mask, self.slopes, self.offset

    @property
    def hides(self) -> bool:
        """Whether a key that is not kept has no weight beside one that is, whatever the scores."""
        return self.action is not Action.FLOOR and self.fill <= ABSORBING


@dataclass(frozen=True)
class Attention(Generic[T]):
    """softmax(terms(softcap(scale * scales * Q Kᵀ)), sinks) V"""

    query: Operand[T]
    key: Operand[T]
    value: Operand[T]
    output: Layout = Layout()
    scale: float = 1.0
    scales: T | None = None  # a factor that is known only at run time, or differs between heads
    softcap: float = 0.0  # 0 for none
    terms: tuple[Term[T], ...] = ()
    sinks: T | None = None  # one more score in each row, whose value vector is 0
    nan_guard: bool = False  # a row whose probabilities are NaN gives zeros
    precision: Precision = "fp32"

    @property
    def tensors(self) -> tuple[T | None, ...]:
        """Every tensor, in the order of the op's inputs."""
        operands = (self.query.tensor, self.key.tensor, self.value.tensor)
        terms = (tensor for term in self.terms for tensor in term.tensors)
        return (*operands, self.scales, self.sinks, *terms)

    @property
    def extras(self) -> list[T]:
        """The tensors beside Q, K and V, all of which broadcast against the scores."""
        return [tensor for tensor in self.tensors[3:] if tensor is not None]

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return self.query.layout, self.key.layout, self.value.layout, self.output

    def map(self, change: Callable[[T], U]) -> Attention[U]:
        """With `change` applied to each tensor, in the order of `tensors`."""

        def changed(owner: Any, *names: str) -> Any:
            present = [name for name in names if getattr(owner, name) is not None]
            return replace(owner, **{name: change(getattr(owner, name)) for name in present})

        query, key, value = (changed(x, "tensor") for x in (self.query, self.key, self.value))
        result: Attention[U] = changed(self, "scales", "sinks")
        terms = tuple(changed(term, "bias", "mask", "slopes", "offset") for term in self.terms)
        return replace(result, query=query, key=key, value=value, terms=terms)
