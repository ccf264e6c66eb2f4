"""The neutral description of one attention: what the matcher finds and every target lowers.

`T` is whatever stands for a tensor: a recipe in a graph, or a NumPy array in the reference.
docs/op.md specifies the meaning, and reference.py computes it. A field that holds a tensor has a
row of the same name in operands.txt.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from itertools import accumulate
from typing import Any, Generic, Literal, TypeVar

from fusion_pass.op.schema import inputs_of, spec_of

T = TypeVar("T")
U = TypeVar("U")

Precision = Literal["fp32", "fast", "bf16", "fp16", "int8"]
MAX_TERMS = 8
MAX_INDEXED = 3  # terms with labels or a table
ABSORBING = -1e30  # adding this to a score gives the same as putting it in the score's place
STEP_FIELDS = frozenset(
    {"rotated", "interleaved", "cos", "sin", "positions", "past_key", "past_value", "cache"}
    | {"key_scales", "value_scales", "extent", "starts", "lengths", "last", "clears", "slots"}
)


@dataclass(frozen=True)
class Layout:
    """How batch, heads, sequence and features (d) are stored. The features always come last."""

    order: str = "bhsd"
    merged_heads: int = 0  # if not 0, the tensor has three axes, the last being heads × features
    first_head: int = 0
    heads: int = 0  # if not 0, only so many of the merged heads are meant, as in a packed QKV

    @property
    def to_logical(self) -> list[int]:
        """The Transpose that takes the stored axes to batch, heads, sequence and features."""
        return [self.order.index(axis) for axis in "bhsd"]

    def split(self, shape: Sequence[Any], divide: Callable[[Any, int], Any]) -> list[Any]:
        """A stored shape with four axes: [2, 5, 32] with 4 merged heads is [2, 5, 4, 8]."""
        heads = self.merged_heads
        return [*shape[:2], heads, divide(shape[2], heads)] if heads else [*shape]

    def logical(self, shape: Sequence[Any], divide: Callable[[Any, int], Any]) -> list[Any]:
        """A stored shape as batch, heads, sequence and features."""
        split = self.split(shape, divide)
        batch, heads, *rest = (split[axis] for axis in self.to_logical)
        return [batch, self.heads or heads, *rest]

    def stored(self, sizes: Sequence[Any]) -> list[Any]:
        """The inverse of `logical`. A size of None is unknown."""
        *outer, heads, last = (sizes[axis] for axis in self.to_stored)
        if not self.merged_heads:
            return [*outer, heads, last]
        return [*outer, None if last is None else self.merged_heads * last]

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
    ZERO = 3  # is not used: a key that is not kept loses its weight after the softmax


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

    # A key is kept only if least <= labels <= most, as with equal segment numbers.
    labels: T | None = None
    least: T | None = None
    most: T | None = None

    # One more bias or mask, as a table whose last axis is read at row_index + key_index.
    gains: T | None = None
    keeps: T | None = None
    row_index: T | None = None
    key_index: T | None = None  # if it is not j itself
    # The band drops no key, but picks the table's row: 0 before it, 1 inside it and 2 after it.
    regions: bool = False

    @property
    def table(self) -> T | None:
        return self.keeps if self.gains is None else self.gains

    @property
    def is_indexed(self) -> bool:
        return self.table is not None or self.labels is not None

    @property
    def hides(self) -> bool:
        """Whether a key that is not kept has no weight beside one that is, whatever the scores."""
        return self.action in (Action.ADD, Action.REPLACE) and self.fill <= ABSORBING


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

    # The first `rotated` features of Q and of the new keys turn in pairs, by these tables.
    rotated: int = 0
    interleaved: bool = False  # a pair is two neighbours, and not one feature of each half
    cos: T | None = None
    sin: T | None = None
    positions: T | None = None  # each token's row in the tables, if that is not its own number

    # With a past, `key` and `value` are the new rows, and the op attends to the present.
    past_key: T | None = None
    past_value: T | None = None
    cache: Layout = Layout()
    key_scales: T | None = None  # of an int8 cache
    value_scales: T | None = None
    extent: T | None = None  # its last size is the number of keys, if that is not past + new
    starts: T | None = None  # where each sequence's new rows go, if they are not the last keys
    lengths: T | None = None  # how many of the keys each sequence has, if not all
    last: T | None = None  # each sequence's last position, which stands for both, and for more
    clears: bool = False  # a present that is not the past's buffer gets zeros after a length

    # Q, K, V and the output may hold only some tokens of a padded batch, as one long sequence.
    slots: T | None = None  # for each place in that batch: its token's row, or -1

    @property
    def has_cache(self) -> bool:
        return self.past_key is not None

    @property
    def has_step(self) -> bool:
        """Whether the op does something to Q, K or V before it attends."""
        moves = self.has_cache or self.slots is not None or any(x.heads for x in self.layouts)
        return moves or bool(self.rotated)

    def without_step(self) -> Attention[T]:
        """With no rotation, cache or packing. The caller puts what they give in their place."""
        changes: dict[str, Any] = {x.name: x.default for x in fields(self) if x.name in STEP_FIELDS}
        return replace(self, **changes)

    def with_joined_matrices(self, joined: T) -> Attention[T]:
        """With Q, K and V side by side in one tensor. Each must be whole, with merged heads."""
        counts = [x.layout.merged_heads for x in self.matrices]
        query, key, value = (
            Operand(joined, Layout("bshd", sum(counts), first, count))
            for first, count in zip(accumulate([0, *counts]), counts, strict=False)
        )
        return replace(self, query=query, key=key, value=value)

    def spelled_out(self, starts: T, lengths: T, positions: T) -> Attention[T]:
        """With what `last` stands for in its place."""
        terms = (replace(x, from_end=False, offset=starts) if x.from_end else x for x in self.terms)
        own = positions if self.rotated and self.positions is None else self.positions
        return replace(
            self, last=None, starts=starts, lengths=lengths, positions=own, terms=tuple(terms)
        )

    @property
    def outputs(self) -> list[str]:
        return ["output"] + ["present_key", "present_value"] * self.has_cache

    @property
    def matrices(self) -> tuple[Operand[T], Operand[T], Operand[T]]:
        return self.query, self.key, self.value

    @property
    def layouts(self) -> tuple[Layout, ...]:
        own = self.query.layout, self.key.layout, self.value.layout, self.output
        return (*own, self.cache) if self.has_cache else own

    @property
    def inputs(self) -> dict[str, T]:
        """Each tensor under its name, such as "query" or "mask0", in the schema's order."""
        found = _tensors(self, "op")
        for number, term in enumerate(self.terms):
            found |= {f"{name}{number}": x for name, x in _tensors(term, "term").items()}
        return found

    @property
    def extras(self) -> list[T]:
        """The tensors that broadcast against the scores."""
        return [x for name, x in self.inputs.items() if spec_of(name).role == "scores"]

    def with_inputs(self, tensors: Mapping[str, U]) -> Attention[U]:
        """With these tensors, named as in `inputs`, in the places of its own."""
        terms = tuple(_holding(x, "term", tensors, str(n)) for n, x in enumerate(self.terms))
        result: Attention[U] = replace(_holding(self, "op", tensors), terms=terms)
        return result

    def map(self, change: Callable[[T], U]) -> Attention[U]:
        """With `change` applied to each tensor, in the order of `inputs`."""
        return self.with_inputs({name: change(x) for name, x in self.inputs.items()})


def _tensors(holder: object, owner: str) -> dict[str, Any]:
    held = {name: getattr(holder, name) for name in inputs_of(owner)}
    return {k: x.tensor if isinstance(x, Operand) else x for k, x in held.items() if x is not None}


def _holding(holder: Any, owner: str, tensors: Mapping[str, Any], suffix: str = "") -> Any:
    changes = {}
    for name in inputs_of(owner):
        old, new = getattr(holder, name), tensors.get(name + suffix)
        changes[name] = replace(old, tensor=new) if isinstance(old, Operand) else new
    return replace(holder, **changes)
