"""The score algebra: folds each op between the two products into
terms(softcap(scale * QKᵀ)), with sinks and a NaN guard round the softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import KEY, TRUE, equals, two_valued, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.rule_table import RuleTable
from fusion_pass.graph.shapes.rules import permutation
from fusion_pass.graph.shapes.sizes import Size, product
from fusion_pass.graph.view import FLOAT32, DType, Node, Value, is_float, normal_axis
from fusion_pass.match.layouts.axes import (
    RESHAPES,
    Axes,
    Axis,
    Piece,
    fit,
    flatten,
    is_plain,
    permute,
    regroup,
    span,
)
from fusion_pass.match.masks.reader import MaskReader
from fusion_pass.match.scores.chain import Step
from fusion_pass.match.scores.guards import dead_row_test
from fusion_pass.match.site import Refusal, require_private
from fusion_pass.op.attention import Action

ONE = recipe.constant(1, FLOAT32)


@dataclass(frozen=True)
class Change:
    """A term whose parts have no names yet: add `tensor`, or keep the scores where it holds."""

    action: Action
    tensor: Recipe
    fill: float = 0.0


@dataclass(frozen=True)
class Division:
    """The weights that stay are divided by their sum plus epsilon, before the row's factor."""

    epsilon: float
    guarded: bool  # 0 / 0 gives 0


@dataclass(frozen=True)
class Scores:
    reader: MaskReader
    axes: Axes
    dtype: DType  # of Q, K and V: no Cast may round more coarsely than this
    scale: float = 1.0
    scales: Recipe | None = None
    softcap: float = 0.0
    changes: tuple[Change, ...] = ()
    sinks: Recipe | None = None
    sink_column: int | None = None  # 0 or -1, while the tensor has that extra column
    shifted: bool = False  # each row's maximum has been subtracted
    nan_guard: bool = False
    safe: bool = False  # the source turns a row of -inf into zeros
    # After the softmax: the weights that stay, and factors for each row and for each key.
    kept: Recipe = TRUE
    row_factor: Recipe = ONE
    key_factor: Recipe = ONE
    division: Division | None = None
    notes: tuple[str, ...] = ()

    def size(self, role: str) -> Size:
        return product(piece.size for piece in flatten(self.axes) if piece.role == role)

    def read(self, value: Value) -> Recipe:
        return self.reader.over_scores(value, self.axes)

    def then(self, action: Action, tensor: Recipe, fill: float = 0.0) -> Scores:
        if math.isnan(fill):
            raise Refusal("its mask fills scores with NaN")
        if (action is Action.ADD and equals(tensor, 0)) or (
            action is Action.REPLACE and tensor is TRUE
        ):
            return self
        return replace(self, changes=(*self.changes, Change(action, tensor, fill)))

    def is_key_axis(self, *axes: int) -> bool:
        """Whether these together are the keys."""
        pieces = flatten(self.axes[normal_axis(axis, len(self.axes))] for axis in axes)
        return all(piece.role == "j" for piece in pieces) and span(tuple(pieces)) == self.size("j")


Rule = Callable[[Scores, Step], Scores]
_BEFORE, AFTER = RuleTable[Rule](), RuleTable[Rule]()
folds, folds_after = _BEFORE.add, AFTER.add  # for ops before the softmax, and after it


def fold_scores(scores: Scores, steps: list[Step], after: list[Step]) -> Scores:
    """Folds the steps up to and including the Softmax. A guard `after` it may test its input."""
    softmax = steps[-1].node
    tests = (dead_row_test(s.node[0], softmax[0]) for s in after if s.node.op == "Where")
    testers = [test.comparison for test in tests if test]
    for step in steps:
        node = step.node
        row_max = _row_max(step)
        require_private(step.source, "scores", node, *row_max, *testers, *_shifting(step))
        if step.source in step.others:
            raise Refusal(f"its scores are used twice by {node}")
        closed = scores.shifted or scores.sinks is not None
        if row_max:
            scores = _shifted(scores, row_max[0])
        elif closed and node.op not in ("Softmax", "Cast", "CastLike", "Identity"):
            raise Refusal(f"{node} changes the scores after their maximum or a sink is taken")
        else:
            scores = _BEFORE[node.op](scores, step)
    return scores


def _covers(scores: Scores, axis: Axis, size: Size) -> bool:
    """Whether an axis has the size already that later nodes will stretch it to."""
    return scores.reader.graph.facts.stretched([span(axis), size]) == span(axis) != 1


def stretched(scores: Scores, step: Step) -> Scores:
    """The other operands of an elementwise op may broadcast the scores to a larger shape."""
    if step.source.dtype == np.float64:
        raise Refusal(f"{step.node} changes the scores in float64")
    shape = scores.reader.graph.shape(step.node.output)
    before = scores.reader.graph.shape(step.source)
    axes = [()] * (len(shape) - len(before)) + list(scores.axes)
    before = (1,) * (len(shape) - len(before)) + before
    for index, (old, new) in enumerate(zip(before, shape, strict=True)):
        if old != new and (is_plain(axes[index]) or not _covers(scores, axes[index], new)):
            spare = [role for role in "bh" if all(x.role != role for x in flatten(axes))]
            if old == 1 and spare and not is_plain(axes[index]):
                axes = [tuple(x for x in axis if x.role != spare[0]) for axis in axes]
                axes[index] = (Piece(spare[0], new),)
            elif is_plain(axes[index]):
                axes[index] = fit(axes[index], new)
            else:
                raise Refusal(f"{step.node} may broadcast the scores along a new axis")
    return replace(scores, axes=tuple(axes))


@folds(*RESHAPES)
@folds_after(*RESHAPES)
def reshaped(scores: Scores, step: Step) -> Scores:
    if step.node.op == "Identity":
        return scores
    axes = regroup(scores.axes, scores.reader.graph.shape(step.node.output))
    if axes is None:
        raise Refusal(f"{step.node} regroups the scores in a way that cannot be followed")
    return replace(scores, axes=axes)


@folds("Transpose")
@folds_after("Transpose")
def transposed(scores: Scores, step: Step) -> Scores:
    return replace(scores, axes=permute(scores.axes, permutation(step.node)))


@folds("Cast", "CastLike")
@folds_after("Cast", "CastLike")
def cast(scores: Scores, step: Step) -> Scores:
    to = step.node.output.dtype
    if to is None or not is_float(to) or (to != scores.dtype and to.itemsize < 4):
        raise Refusal(f"{step.node} rounds to {to}, and the op would not")
    return scores


@folds("Dropout")
@folds_after("Dropout")
def dropout(scores: Scores, step: Step) -> Scores:
    training = step.node.optional(2)
    if training is not None and training.number != 0:
        raise Refusal(f"{step.node} may drop weights at random")
    if any(mask.consumers or mask.is_output for mask in step.node.outputs[1:]):
        raise Refusal(f"the mask of {step.node} is used")
    return scores


@folds("Add", "Sum")
def added(scores: Scores, step: Step) -> Scores:
    scores = stretched(scores, step)
    for other in step.others:
        scores = scores.then(Action.ADD, scores.read(other))
    return scores


@folds("Sub")
def subtracted(scores: Scores, step: Step) -> Scores:
    """s - b == s + -b, and b - s == -s + b"""
    scores = stretched(scores, step)
    other = scores.read(step.others[0])
    if step.index == 0:
        return scores.then(Action.ADD, scores.reader.algebra("Neg", other))
    return negated(scores, step).then(Action.ADD, other)


@folds("Neg")
def negated(scores: Scores, step: Step) -> Scores:
    return times(scores, recipe.constant(-1, FLOAT32), step.node)


@folds("Mul", "Div")
def scaled(scores: Scores, step: Step) -> Scores:
    scores = stretched(scores, step)
    factor = scores.read(step.others[0])
    choice = two_valued(factor) if step.node.op == "Mul" else None
    if choice and {choice[1].number, choice[2].number} == {0, 1}:  # s * mask
        keep = choice[0] if choice[1].number else scores.reader.algebra("Not", choice[0])
        return scores.then(Action.REPLACE, keep, 0.0)
    return times(scores, factor, step.node, divide=step.node.op == "Div")


def times(scores: Scores, factor: Recipe, node: Node, *, divide: bool = False) -> Scores:
    """(s + bias) * c == s * c + bias * c, and c * cap * tanh(s / cap) has the cap |c| * cap."""
    algebra, op = scores.reader.algebra, "Div" if divide else "Mul"
    if varies(factor, KEY):
        raise Refusal(f"{node} scales the scores by a different amount for each key")
    fills = [change for change in scores.changes if change.action is not Action.ADD]
    if factor.scalar is None:
        if scores.softcap or fills:
            raise Refusal(f"{node} scales capped or masked scores by a run-time amount")
        scores = replace(
            scores, scales=algebra(op, scores.scales or recipe.constant(1, FLOAT32), factor)
        )
    else:
        c = float(factor.number)
        if c == 0 or not math.isfinite(c):
            raise Refusal(f"{node} scales the scores by {c}")
        if c < 0 and any(change.action is Action.FLOOR for change in fills):
            raise Refusal(f"{node} negates clamped scores")
        c = 1 / c if divide else c
        scores = replace(scores, scale=scores.scale * c, softcap=scores.softcap * abs(c))
    changes = [
        replace(change, tensor=algebra(op, change.tensor, factor))
        if change.action is Action.ADD
        else replace(change, fill=algebra(op, recipe.constant(change.fill, FLOAT32), factor).number)
        for change in scores.changes
    ]
    return replace(scores, changes=tuple(changes))


@folds("Tanh")
def capped(scores: Scores, step: Step) -> Scores:
    """tanh(s) is a soft cap of 1."""
    if scores.softcap or scores.changes:
        raise Refusal(f"{step.node} caps the scores after a bias, a mask or another cap")
    return replace(scores, softcap=1.0)


@folds("Where")
def masked(scores: Scores, step: Step) -> Scores:
    """where(keep, s, x) == where(keep, s, 0) + where(keep, 0, x), for an x that is no constant."""
    scores = stretched(scores, step)
    keep = kept_by(scores, step)
    for node in _shifting(step):  # where(keep, s, s + x) == s + where(keep, 0, x)
        amount = scores.read(node[node[0] is step.source])
        amount = scores.reader.algebra("Neg", amount) if node.op == "Sub" else amount
        zero = recipe.constant(0, amount.dtype)
        return scores.then(Action.ADD, scores.reader.algebra("Where", keep, zero, amount))
    other = scores.read(step.others[1])
    if other.scalar is not None:
        return scores.then(Action.REPLACE, keep, other.number)
    filling = scores.reader.algebra("Where", keep, recipe.constant(0, FLOAT32), other)
    return scores.then(Action.REPLACE, keep, 0.0).then(Action.ADD, filling)


def _shifting(step: Step) -> list[Node]:
    """The Add or Sub that gives a Where's other case from the same scores, if there is one."""
    other = step.others[1] if step.node.op == "Where" and step.index else None
    node = (
        other.producer if other and other.readers == [step.node] and not other.is_output else None
    )
    if not node or node.op not in ("Add", "Sub") or node[0] is node[1]:
        return []
    return [node] if step.source in node.operands[: 1 if node.op == "Sub" else 2] else []


def kept_by(scores: Scores, step: Step) -> Recipe:
    condition = scores.read(step.node[0])
    return condition if step.index == 1 else scores.reader.algebra("Not", condition)


@folds("Max", "Clip")
def floored(scores: Scores, step: Step) -> Scores:
    node = step.node
    low: float | None
    high: float | None
    if node.op == "Max":
        scores = stretched(scores, step)
        least = scores.read(step.others[0]).scalar if len(step.others) == 1 else None
        low, high = None if least is None else float(least), math.inf
    else:
        given = node.optional(1), node.optional(2)
        low = given[0].number if given[0] else node.attributes.get("min", -math.inf)
        high = given[1].number if given[1] else node.attributes.get("max", math.inf)
    if low is None or high is None or high < np.finfo(FLOAT32).max:
        raise Refusal(f"{node} limits the scores by more than one fixed floor")
    return scores.then(Action.FLOOR, TRUE, low)


@folds("Expand")
def expanded(scores: Scores, step: Step) -> Scores:
    graph = scores.reader.graph
    if graph.shape(step.node.output) != graph.shape(step.source):
        raise Refusal(f"{step.node} may repeat the scores")
    return scores


@folds("Concat")
def with_sinks(scores: Scores, step: Step) -> Scores:
    node, graph = step.node, scores.reader.graph
    axis = normal_axis(node.attributes["axis"], len(scores.axes))
    if (
        len(step.others) != 1
        or not scores.is_key_axis(axis)
        or graph.shape(step.others[0])[axis] != 1
    ):
        raise Refusal(f"{node} joins more than one sink column to the scores")
    sinks = scores.reader.algebra.cast(scores.read(step.others[0]), FLOAT32)
    return replace(scores, sinks=sinks, sink_column=-1 if step.index == 0 else 0)


def _row_max(step: Step) -> list[Node]:
    """The ReduceMax of s - max(s), if that is what the step is."""
    node = step.node[1].producer if step.node.op == "Sub" and step.index == 0 else None
    return [node] if node and node.op == "ReduceMax" and node[0] is step.source else []


def _shifted(scores: Scores, reduction: Node) -> Scores:
    """softmax(s - max(s)) == softmax(s)"""
    axes = reduction.integers("axes", 1) or ()
    if not axes or not scores.is_key_axis(*axes) or not reduction.attributes.get("keepdims", 1):
        raise Refusal(f"{reduction} takes the scores' maximum over more than the keys")
    require_private(reduction.output, "row maxima", *reduction.output.readers[:1])
    return replace(scores, shifted=True)


def softmax_axes(node: Node) -> list[int]:
    """Those that a Softmax normalises."""
    if "axes" in node.attributes:
        return [*node.attributes["axes"]]
    shape = node.graph.shape(node[0])
    axis = normal_axis(node.attributes.get("axis", -1), len(shape))
    later = range(axis, len(shape)) if node.attributes.get("flattens") else ()
    return [index for index in later if shape[index] != 1] or [axis]


@folds("Softmax")
def normalised(scores: Scores, step: Step) -> Scores:
    if not scores.is_key_axis(*softmax_axes(step.node)):
        raise Refusal("it does not normalise over the keys alone, so it is not attention")
    return scores
