"""The read-only view of a model that the matcher works on.

Ops have ONNX's names and meanings, whatever format the model came in. An op of another domain is
named "domain.Op". Only nodes that contribute to an output are in the view.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Shape, Size

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Feed: TypeAlias = Mapping[str, Array]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
HALVES = (FLOAT16, BFLOAT16)

DATA_INPUTS = {"Shape": 0, "CastLike": 1}  # how many leading inputs these ops read the data of
SMALL = 64  # the most elements that a value's `content` holds


def is_float(dtype: DType | None) -> bool:
    return dtype is not None and (dtype.kind == "f" or dtype in HALVES)


@dataclass(eq=False, repr=False)
class Value:
    name: str
    handle: Any  # the format's own object
    dtype: DType | None = None
    shape: Shape | None = None
    declared: tuple[int | str | None, ...] | None = None  # the shape that the file states
    content: Array | None = None  # if small and known; of dtype object if it holds symbolic sizes
    load: Callable[[], Array] | None = None  # for a stored constant of any size
    producer: Node | None = None
    consumers: list[Node] = field(default_factory=list)
    is_output: bool = False
    has_default: bool = False  # for an input that the caller may leave out
    aliases: list[str] = field(default_factory=list)  # other names that an input answers to
    is_declared_right: bool = False  # the type and the fixed sizes were inferred, not just stated

    def __repr__(self) -> str:
        return f"Value({self.name!r}, {self.shape})"

    @property
    def constant(self) -> Array | None:
        return None if self.content is None or self.content.dtype == object else self.content

    @property
    def number(self) -> float | None:
        """The one element of a constant that has only one."""
        constant = self.constant
        return float(constant.flat[0]) if constant is not None and constant.size == 1 else None

    @property
    def readers(self) -> list[Node]:
        """The consumers that need more than its shape or its type."""
        consumers = dict.fromkeys(self.consumers)
        return [node for node in consumers if self in node.inputs[: DATA_INPUTS.get(node.op)]]


@dataclass(eq=False, repr=False)
class Node:
    op: str
    name: str
    handle: Any
    graph: Graph
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]
    subgraphs: list[Graph] = field(default_factory=list)
    kind: str | None = None  # the format's own name for the op, if it has another

    def __repr__(self) -> str:
        return f'{self.kind or self.op} "{self.name}"'

    def __getitem__(self, index: int) -> Value:
        """A required input."""
        value = self.optional(index)
        if value is None:
            raise Unknown(f"{self} lacks input {index}")
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def sizes(self, name: str, index: int) -> Shape | None:
        """A list that old opsets give as an attribute and new ones as an input; None if absent."""
        if name in self.attributes:
            return tuple(self.attributes[name])
        value = self.optional(index)
        return None if value is None else self.graph.elements(value)

    def integers(self, name: str, index: int) -> tuple[int, ...] | None:
        sizes = self.sizes(name, index)
        return None if sizes is None else tuple(map(static, sizes))


@dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # in topological order
    facts: Facts = field(default_factory=Facts)
    _places: dict[Node, int] = field(default_factory=dict)

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.all_nodes()

    def place(self, node: Node) -> int:
        """A number that is higher for each later node."""
        if node not in self._places:
            self._places = {node: index for index, node in enumerate(self.nodes)}
        return self._places[node]

    def shape(self, value: Value) -> Shape:
        if value.shape is None:
            raise Unknown(f'the rank of "{value.name}" is unknown')
        return self.facts.resolve_all(value.shape)

    def elements(self, value: Value) -> Shape:
        if value.content is None or value.content.dtype.kind not in "iuO":
            raise Unknown(f'"{value.name}" is known only at run time')
        return self.facts.resolve_all(value.content.ravel().tolist())


class Unknown(Exception):
    """The graph does not say something that was asked of it."""


def static(size: Size) -> int:
    if not isinstance(size, int):
        raise Unknown("a size that must be fixed is known only at run time")
    return size


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unknown(f"axis {axis} is out of range")
    return axis % rank
