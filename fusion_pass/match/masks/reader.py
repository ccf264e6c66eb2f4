"""The mask algebra's first half: reads a subgraph as an expression of (batch, head, query, key).

Ops that only move data are pushed down to the leaves, so what remains is elementwise, over
positions, constants and tensors of the graph. A tensor that no rule explains is a leaf.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fusion_pass.graph.elementwise import COMPARISONS, ELEMENTWISE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import KEY, QUERY, Algebra, equals, is_quadratic
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.rule_table import RuleTable
from fusion_pass.graph.shapes.rules import permutation
from fusion_pass.graph.shapes.sizes import Shape, Size, product
from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import (
    FLOAT32,
    HALVES,
    INT64,
    DType,
    Graph,
    Node,
    Unknown,
    Value,
    normal_axis,
)
from fusion_pass.match.layouts.axes import (
    RESHAPES,
    Axes,
    Axis,
    Piece,
    arrange,
    fit,
    flatten,
    is_plain,
    regroup,
    span,
)
from fusion_pass.match.masks.labels import by_parts
from fusion_pass.match.masks.linear import Linear, compare, divided, edge, linear
from fusion_pass.match.masks.stored import stored_band, stored_range, without_repeats
from fusion_pass.match.site import Masks

ROLES = "bhij"
MAX_DEPTH = 100  # nodes in a row; a deeper tensor is a leaf
MAX_NODES = 4000  # for one mask


@dataclass(frozen=True)
class Index:
    """Which elements along one stored axis are read: start + the position that the pieces give."""

    pieces: Axis = ()
    start: Size = 0
    picks: Recipe | None = None  # if set, the positions come from this tensor instead

    @property
    def role(self) -> int | None:
        return ROLES.index(self.pieces[0].role) if is_plain(self.pieces) else None


Window = tuple[Index, ...]
Rule = Callable[["MaskReader", Node, Window], Recipe]
_RULES = RuleTable[Rule]()
reads = _RULES.add


class MaskReader:
    """One for each graph, so that layers which share a mask share the work of reading it."""

    def __init__(self, graph: Graph, *, widen: bool, masks: Masks) -> None:
        """With `widen`, 16-bit floats are computed in fp32, as for the sites of a 16-bit model."""
        self._explains, self.checks_lengths = masks is not Masks.OPAQUE, masks is Masks.CHECKED
        self.indexes = masks is Masks.INDEXED
        self.graph, self.algebra, self._widen = graph, Algebra(graph.facts), widen
        self._known: dict[tuple[Value, Window], Recipe] = {}
        self._sources: dict[Recipe, tuple[Value, Window]] = {}
        self._depth = self._budget = 0
        self._overreaching = False

    def over_scores(self, value: Value, axes: Axes) -> Recipe:
        """`value` as it broadcasts against scores that have these axes."""
        self._budget = MAX_NODES
        try:
            return self.broadcast(value, tuple(map(Index, axes)), tuple(map(span, axes)))
        except Unknown:  # it may be stretched along part of a role, which takes a copy
            x = recipe.existing(self.graph, value)
            if len(x.shape) > len(axes):
                raise
            x = arrange(x, tuple(map(fit, axes[len(axes) - len(x.shape) :], x.shape)), ROLES)
            return self.algebra.cast(x, self.working_type(x.dtype))

    def reuse(self, x: Recipe) -> Recipe:
        """`x` with its quadratic parts, which could not be named, taken from the graph as it is."""
        parts = [
            part for part in x.walk(ELEMENTWISE) if is_quadratic(part) and part in self._sources
        ]
        return self.algebra.substitute(x, {p: self._leaf(*self._sources[p]) for p in parts})

    def broadcast(self, value: Value, window: Window, shape: Shape) -> Recipe:
        """Reads a value that broadcasts to `shape`, through a window on that shape."""
        own = self.graph.shape(value)
        extra = len(shape) - len(own)
        if extra < 0:
            raise Unknown("one of its operands has more axes than the scores")
        return self.read(value, tuple(map(self._shrink, window[extra:], own, shape[extra:])))

    def _shrink(self, index: Index, own: Size, full: Size) -> Index:
        if own == full:
            return index
        if own != 0 and self.graph.facts.at_least(1, own):
            return Index()
        # The two sizes are equal, or this one is 1; only the run will tell.
        if index.start != 0 or index.picks or (index.pieces and not is_plain(index.pieces)):
            raise Unknown("a mask's size cannot be related to that of the scores")
        if not index.pieces:
            return index
        size = span(index.pieces)
        size = own if size == full else self.graph.facts.minimum(own, size)
        return Index((replace(index.pieces[0], size=size),))

    def read(self, value: Value, window: Window) -> Recipe:
        if (value, window) not in self._known:
            self._budget -= 1
            self._depth += 1
            try:
                found = self._explain(value, window) or self._looked_up(value, window)
                found = found or self._leaf(value, window)
            finally:
                self._depth -= 1
            self._known[value, window] = found
            if not self._overreaching and not any(index.picks for index in window):
                self._sources.setdefault(found, (value, window))
        return self._known[value, window]

    def read_beyond(self, value: Value, window: Window) -> Recipe:
        """Reads through a window that reaches outside the tensor, so no stored element will do."""
        before, self._overreaching = self._overreaching, True
        try:
            found = self.read(value, window)
        finally:
            self._overreaching = before
        if any(part.op in ("Slice", "Gather") for part in found.walk()):
            raise Unknown
        return found

    def working_type(self, dtype: DType | None) -> DType:
        if dtype is None:
            raise Unknown("the type of a mask is unknown")
        return FLOAT32 if dtype in HALVES else dtype

    def position(self, index: Index) -> Recipe:
        start = recipe.size(index.start)
        if index.picks:
            return self.algebra("Add", index.picks, start)
        within = recipe.size(0)
        for piece in (piece for piece in index.pieces if piece.size != 1):
            own = recipe.positions(ROLES.index(piece.role), piece.outer * piece.size * piece.inner)
            own = self.algebra("Div", own, recipe.size(piece.inner))
            own = own if piece.outer == 1 else self.algebra("Mod", own, recipe.size(piece.size))
            within = self.algebra("Add", self.algebra("Mul", within, recipe.size(piece.size)), own)
        return self.algebra("Add", within, start)

    def _explain(self, value: Value, window: Window) -> Recipe | None:
        node, content = value.producer, value.content
        if not self._explains and value.number is None:
            return None
        try:
            if content is not None and content.dtype == object and content.size == 1:
                size = recipe.size(self.graph.elements(value)[0])
                return self.algebra.cast(size, self.working_type(value.dtype))
            if value.constant is not None or value.load is not None:
                return self._stored(value, window)
            rounds = value.dtype in HALVES and not self._widen
            if node and not rounds and self._depth < MAX_DEPTH and self._budget > 0:
                return _RULES[node.op](self, node, window) if node.op in _RULES else None
        except Unknown:
            pass
        return None

    def _stored(self, value: Value, window: Window) -> Recipe | None:
        array = value.constant if value.load is None or value.constant is not None else value.load()
        assert array is not None
        array = without_repeats(array)
        if array.size == 1:
            return recipe.constant(array.flat[0], self.working_type(array.dtype))
        long = [index for index, size in zip(window, array.shape, strict=True) if size != 1]
        if len(long) == 1 and (first := stored_range(array.ravel())) is not None:
            position = self.algebra("Add", self.position(long[0]), recipe.size(first))
            return self.algebra.cast(position, array.dtype)
        if len(long) != 2 or not (band := stored_band(array.squeeze())):
            return None
        distance = self.algebra("Sub", self.position(long[1]), self.position(long[0]))
        dtype = self.working_type(array.dtype)
        result = recipe.constant(band[-1][1], dtype)
        for last, number in reversed(band[:-1]):
            within = self.apply("LessOrEqual", distance, recipe.size(last))
            result = self.algebra("Where", within, recipe.constant(number, dtype), result)
        return result

    def apply(self, op: str, *inputs: Recipe, dtype: DType | None = None) -> Recipe:
        if op == "NotEqual":
            return self.algebra("Not", self.apply("Equal", *inputs))
        if op in ("Div", "FloorDiv", "Mod") and (parts := divided(self.algebra, *inputs)):
            return self.algebra.cast(parts[op == "Mod"], inputs[0].dtype)
        if op not in COMPARISONS or all(x.op == "Constant" for x in inputs):
            return self.algebra(op, *inputs, dtype=dtype)
        if named := compare(self.algebra, op, *inputs) or by_parts(self.algebra, op, *inputs):
            return named
        if op.endswith("OrEqual") and inputs[0].dtype.kind == "i":  # old opsets lack these two
            opposite = "Greater" if op == "LessOrEqual" else "Less"
            return self.algebra("Not", self.algebra(opposite, *inputs))
        return self.algebra(op, *inputs)

    def _looked_up(self, value: Value, window: Window) -> Recipe | None:
        """By each element's number, if it is picked by a tensor, or repeated within a role."""
        pieces = flatten(index.pieces for index in window)
        roles = {piece.role for piece in pieces}
        is_repeated = roles >= {"i", "j"} and any(
            span(own := tuple(x for x in pieces if x.role == role))
            != own[0].outer * own[0].size * own[0].inner
            for role in "ij"
        )
        picks = [self.position(index) for index in window if index.picks]
        # One of several whole masks, picked by a single number, is no smaller as a table.
        is_whole = roles >= {"i", "j"} and not any(x.shape for x in picks)
        if not self.indexes or not (is_repeated or (picks and not is_whole)):
            return None
        x, number = recipe.existing(self.graph, value), recipe.size(0)
        for axis, index in enumerate(window):
            stride = recipe.size(product(x.shape[axis + 1 :]))
            number = self.algebra("Add", number, self.algebra("Mul", self.position(index), stride))
        flat = recipe.cast(recipe.reshape(x, [product(x.shape)]), self.working_type(x.dtype))
        return recipe.gather(flat, number, 0)

    def _leaf(self, value: Value, window: Window) -> Recipe:
        if any(index.picks for index in window):
            raise Unknown
        x = recipe.existing(self.graph, value)
        for axis, index in enumerate(window):
            x = recipe.narrow(x, axis, index.start, span(index.pieces))
        x = arrange(x, tuple(index.pieces for index in window), ROLES)
        return self.algebra.cast(x, self.working_type(x.dtype))


@reads(*ELEMENTWISE, "CastLike")
def elementwise(reader: MaskReader, node: Node, window: Window) -> Recipe:
    shape, dtype = reader.graph.shape(node.output), reader.working_type(node.output.dtype)
    if node.attributes.get("fmod"):
        raise Unknown
    if node.op in ("Cast", "CastLike"):
        return reader.algebra.cast(reader.read(node[0], window), dtype)
    inputs = [reader.broadcast(value, window, shape) for value in node.operands]
    return reader.apply(node.op, *inputs, dtype=dtype)


@reads("Clip")
def clipped(reader: MaskReader, node: Node, window: Window) -> Recipe:
    if node.attributes:  # before opset 11, where it takes only floats
        raise Unknown
    x, shape = reader.read(node[0], window), reader.graph.shape(node.output)
    for op, bound in (("Max", node.optional(1)), ("Min", node.optional(2))):
        x = reader.apply(op, x, reader.broadcast(bound, window, shape)) if bound else x
    return x


@reads("Expand", "Tile")
def expanded(reader: MaskReader, node: Node, window: Window) -> Recipe:
    before, after = reader.graph.shape(node[0]), reader.graph.shape(node.output)
    if node.op == "Tile" and any(a not in (1, b) for a, b in zip(before, after, strict=True)):
        raise Unknown
    return reader.broadcast(node[0], window, after)


@reads("ConstantOfShape")
def filled(reader: MaskReader, node: Node, window: Window) -> Recipe:
    fill = node.attributes.get("value", np.zeros(1, FLOAT32))
    return recipe.constant(fill.flat[0], reader.working_type(fill.dtype))


@reads("Range")
def counted(reader: MaskReader, node: Node, window: Window) -> Recipe:
    """range(start, _, step)[k] == start + k * step"""
    algebra, dtype = reader.algebra, reader.working_type(node.output.dtype)
    start, step = (reader.broadcast(node[i], window, (1,)) for i in (0, 2))
    if linear(start) is None or linear(step) is None:
        raise Unknown
    start, step = algebra.cast(start, dtype), algebra.cast(step, dtype)
    return algebra(
        "Add", algebra("Mul", algebra.cast(reader.position(window[0]), dtype), step), start
    )


@reads("NonZero")
def indices_of_ones(reader: MaskReader, node: Node, window: Window) -> Recipe:
    if reader.graph.shape(node.output) != (1, *reader.graph.shape(node[0])):
        raise Unknown
    return reader.position(window[1])  # every element counts, so each is at its own index


@reads("CumSum")
def counted_up(reader: MaskReader, node: Node, window: Window) -> Recipe:
    """cumsum(ones)[k] == k + 1"""
    (axis,), x = node.integers("axis", 1) or (), reader.read(node[0], window)
    if not equals(x, 1) or node.attributes.get("reverse") or not _is_filled(node[0]):
        raise Unknown
    first = recipe.size(0 if node.attributes.get("exclusive") else 1)
    return reader.algebra.cast(reader.algebra("Add", reader.position(window[axis]), first), x.dtype)


def _is_filled(value: Value) -> bool:
    """Whether all of a tensor is one number, outside the window too."""
    node = value.producer
    if node and node.op in RESHAPES | {"Cast", "Expand"} and value.number is None:
        return _is_filled(node[0])
    return value.number is not None or (node is not None and node.op == "ConstantOfShape")


@reads("Gather")
def picked(reader: MaskReader, node: Node, window: Window) -> Recipe:
    """triangle[positions] is the triangle's rule at those positions."""
    algebra, shape = reader.algebra, reader.graph.shape(node[0])
    axis = normal_axis(node.attributes.get("axis", 0), len(shape))
    end = axis + len(reader.graph.shape(node[1]))
    picks = _wrapped(reader, reader.read(node[1], window[axis:end]), shape[axis])
    found = _worth_picking(
        reader.read(node[0], (*window[:axis], Index(picks=picks), *window[end:]))
    )
    if not node.attributes.get("zeros_outside"):  # in ONNX, an index out of range is an error
        return found
    below = reader.apply("Less", picks, recipe.size(0))
    inside = algebra(
        "And", algebra("Not", below), reader.apply("Less", picks, recipe.size(shape[axis]))
    )
    return algebra("Where", inside, found, recipe.constant(0, found.dtype))


def _wrapped(reader: MaskReader, index: Recipe, size: Size) -> Recipe:
    given = reader.algebra.cast(index, INT64)
    from_end = reader.algebra("Add", given, recipe.size(size))
    return reader.algebra("Where", reader.apply("Less", given, recipe.size(0)), from_end, given)


def _worth_picking(x: Recipe) -> Recipe:
    """A small tensor is better taken as it is than gathered again."""
    if not is_quadratic(x) and any(part.op == "Gather" for part in x.walk(ELEMENTWISE)):
        raise Unknown
    return x


@reads("GatherND")
def picked_in_order(reader: MaskReader, node: Node, window: Window) -> Recipe:
    """mask[arange(b), arange(j)] is the mask itself."""
    *outer, depth = reader.graph.shape(node[1])
    if node.attributes.get("batch_dims") or not isinstance(depth, int):
        raise Unknown
    indices = []
    for coordinate in range(depth):
        given = reader.read(node[1], (*window[: len(outer)], Index((), coordinate)))
        if (form := linear(given)) is None:
            raise Unknown
        match form.parts if reader.graph.facts.at_least(form.constant, 0) else None:
            case []:
                indices.append(Index((), form.constant))
            case [(part, 1)] if part.op == "Positions":
                piece = Piece(ROLES[part.axis], part.shape[part.axis])
                indices.append(Index((piece,), form.constant))
            case _:
                size = reader.graph.shape(node[0])[coordinate]
                indices.append(Index(picks=_wrapped(reader, given, size)))
    moved = (*indices, *window[len(outer) :])
    roles = [piece.role for index in moved for piece in index.pieces]
    if len(set(roles)) < len(roles):  # a diagonal
        raise Unknown
    return _worth_picking(reader.read(node[0], moved))


@reads("Transpose")
def transposed(reader: MaskReader, node: Node, window: Window) -> Recipe:
    order = permutation(node)
    return reader.read(node[0], tuple(window[order.index(axis)] for axis in range(len(order))))


@reads(*RESHAPES)
def reshaped(reader: MaskReader, node: Node, window: Window) -> Recipe:
    before, after = reader.graph.shape(node[0]), reader.graph.shape(node.output)
    step: Node | None = node
    while step and step.op in RESHAPES and step[0].shape is not None:  # a later one may undo it
        first = reader.graph.shape(step[0])
        if [n for n in first if n != 1] == [n for n in after if n != 1]:
            kept = (index for index, size in zip(window, after, strict=True) if size != 1)
            return reader.read(step[0], tuple(Index() if n == 1 else next(kept) for n in first))
        step = step[0].producer
    axes = tuple(index.pieces for index in window)
    if any(index.picks for index in window):
        raise Unknown
    if tuple(map(span, axes)) != after or (regrouped := regroup(axes, before)) is None:
        raise Unknown
    if tuple(map(span, regrouped)) != before:
        raise Unknown
    found = reader.read(node[0], tuple(map(Index, regrouped)))
    # A tensor that is small already is cheaper to take as it is than to split and join again.
    if found.shape and not is_quadratic(found) and product(found.shape) == product(after):
        raise Unknown
    return found


@reads("Slice")
def sliced(reader: MaskReader, node: Node, window: Window) -> Recipe:
    moved = list(window)
    for axis, cut in cuts(node).items():
        if cut.start is None or cut.step != 1:
            raise Unknown
        moved[axis] = replace(
            window[axis], start=window[axis].start + reader.graph.facts.resolve(cut.start)
        )
    return reader.read(node[0], tuple(moved))


@reads("Trilu")
def triangle(reader: MaskReader, node: Node, window: Window) -> Recipe:
    """triu(x, k)[r, c] == where(c - r >= k, x[r, c], 0)"""
    x = reader.read(node[0], window)
    given = node.optional(1)
    diagonal = recipe.size(reader.graph.elements(given)[0] if given else 0)
    distance = reader.algebra("Sub", reader.position(window[-1]), reader.position(window[-2]))
    op = "GreaterOrEqual" if node.attributes.get("upper", 1) else "LessOrEqual"
    return reader.algebra(
        "Where", reader.apply(op, distance, diagonal), x, recipe.constant(0, x.dtype)
    )


@reads("Concat")
def joined(reader: MaskReader, node: Node, window: Window) -> Recipe:
    """concat(a, b)[j] == where(j < len(a), a[j], b[j - len(a)])"""
    axis = normal_axis(node.attributes["axis"], len(window))
    index, result = window[axis], None
    if index.picks:
        raise Unknown
    end = reader.graph.shape(node.output)[axis]
    for value in reversed(node.operands):
        shape = reader.graph.shape(value)
        if len(shape) != len(window):
            raise Unknown
        begin = end - shape[axis]
        moved = (*window[:axis], replace(index, start=index.start - begin), *window[axis + 1 :])
        if span(index.pieces) == 1:
            facts = reader.graph.facts
            if facts.at_least(index.start, begin) and facts.at_least(end - 1, index.start):
                return reader.read(value, moved)
        elif index.role == KEY and any(i.role == QUERY for i in window):
            if shape[axis] == 1:
                moved = (*window[:axis], Index(), *window[axis + 1 :])
            part = reader.read_beyond(value, moved)
            key = recipe.positions(KEY, span(index.pieces))
            inside = edge(reader.algebra, key, Linear((), end - 1 - index.start))
            result = part if result is None else reader.algebra("Where", inside, part, result)
        end = begin
    if result is None:
        raise Unknown
    return result


@reads("ScatterND")
def assigned(reader: MaskReader, node: Node, window: Window) -> Recipe:
    """mask[:, :, :, :] = x is exported as a scatter of x to every index in turn."""
    shape = reader.graph.shape(node[0])
    rank = len(shape)
    if node.attributes.get("reduction", "none") != "none" or rank > len(ROLES):
        raise Unknown
    if reader.graph.shape(node[1]) != (*shape, rank):
        raise Unknown
    everywhere = tuple(Index((Piece(role, n),)) for role, n in zip(ROLES, shape, strict=False))
    for axis in range(rank):
        coordinate = reader.read(node[1], (*everywhere, Index((), axis)))
        if reader.algebra.cast(coordinate, INT64) is not reader.position(everywhere[axis]):
            raise Unknown
    return reader.read(node[2], window)
