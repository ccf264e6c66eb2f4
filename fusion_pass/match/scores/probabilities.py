"""The score algebra after the softmax: guards, masks, factors and a second normalisation."""

from __future__ import annotations

import math
from dataclasses import replace

from fusion_pass.graph.idioms.softmax import RENORMALISE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import (
    KEY,
    QUERY,
    TRUE,
    Algebra,
    equals,
    two_valued,
    varies,
)
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import BOOL, FLOAT32, Node, is_float
from fusion_pass.match.masks.labels import conditions
from fusion_pass.match.scores.chain import Step
from fusion_pass.match.scores.folding import (
    AFTER,
    ONE,
    Change,
    Division,
    Scores,
    folds_after,
    kept_by,
    stretched,
)
from fusion_pass.match.scores.guards import dead_row_test
from fusion_pass.match.site import Refusal
from fusion_pass.op.attention import ABSORBING, Action
from fusion_pass.op.decomposition import number

_COARSE = 2.0**17  # a score of this size is too coarse to add a logarithm to
_ABSORBS_SUMS = 2.0**28  # whose neighbours in float32 are too far for any logarithm of a count
_UNDERFLOW = (
    "its mask now comes before the softmax, so a row stays right where a masked key's score is so "
    "high that the source's weights would underflow"
)


def fold_probabilities(scores: Scores, steps: list[Step]) -> Scores:
    for step in steps:
        if scores.sink_column is not None and step.node.op not in ("Slice", "Cast", "CastLike"):
            raise Refusal(f"{step.node} sees the sink column of its probabilities")
        before, scores = scores, AFTER[step.node.op](scores, step)
        if before.division and any(
            getattr(before, x) is not getattr(scores, x) for x in ("kept", "key_factor", "changes")
        ):
            raise Refusal(f"{step.node} masks its probabilities after a second normalisation")
    if scores.sink_column is not None:
        raise Refusal("a column that is joined to its scores also has a value vector")
    if scores.kept.shape and not varies(scores.kept, QUERY):  # any target can scale V instead
        factor = scores.reader.algebra.cast(scores.kept, FLOAT32)
        return _times(replace(scores, kept=TRUE), factor, steps[-1].node)
    return scores


@folds_after("Slice")
def without_sinks(scores: Scores, step: Step) -> Scores:
    facts = scores.reader.graph.facts
    shape, found = scores.reader.graph.shape(step.source), False
    for axis, cut in cuts(step.node).items():
        taken = [None if n is None else facts.resolve(n) for n in (cut.start, cut.length, cut.step)]
        if scores.sink_column is not None and scores.is_key_axis(axis):
            found = taken == [scores.sink_column + 1, scores.size("j"), 1]
        elif taken != [0, shape[axis], 1]:
            raise Refusal(f"{step.node} drops some of its probabilities")
    if scores.sink_column is not None and not found:
        raise Refusal(f"{step.node} does not drop exactly the sink column")
    return replace(scores, sink_column=None)


@folds_after("Where")
def guarded(scores: Scores, step: Step) -> Scores:
    node = step.node
    scores = stretched(scores, step)
    if step.index == 0 or not equals(scores.read(step.others[1]), 0):
        raise Refusal(f"{node} replaces probabilities with something other than 0")
    test = node[0].producer
    if test and test.op == "IsNaN" and test[0] is step.source:
        if step.index != 2:
            raise Refusal(f"{node} keeps only the probabilities that are NaN")
        division = scores.division and replace(scores.division, guarded=True)
        return replace(scores, nan_guard=True, division=division)
    softmax = step.source.producer
    while softmax and softmax.op in ("Cast", "Identity"):
        softmax = softmax[0].producer
    if softmax and softmax.op == "Softmax" and (dead := dead_row_test(node[0], softmax[0])):
        if not scores.is_key_axis(dead.axis) or dead.negated != (step.index == 1):
            raise Refusal(f"{node} zeroes other rows than those that are all -inf")
        return replace(scores, safe=True)
    return _zeroed(scores, kept_by(scores, step))


@folds_after("Mul", "Div")
def weighted(scores: Scores, step: Step) -> Scores:
    scores, algebra = stretched(scores, step), scores.reader.algebra
    factor = algebra.cast(scores.read(step.others[0]), FLOAT32)
    if step.node.op == "Div" and varies(factor, KEY):
        raise Refusal(f"{step.node} divides its probabilities by a different amount for each key")
    return _times(
        scores,
        algebra("Div", ONE, factor) if step.node.op == "Div" else factor,
        step.node,
        masks=True,
    )


def _times(scores: Scores, factor: Recipe, node: Node, *, masks: bool = False) -> Scores:
    """A factor for each key can scale V, and one for each row the output."""
    algebra, choice = scores.reader.algebra, two_valued(factor)
    if masks and choice and {choice[1].number, choice[2].number} == {0, 1}:
        return _zeroed(scores, choice[0] if choice[1].number else algebra("Not", choice[0]))
    if not varies(factor, KEY):
        return replace(scores, row_factor=algebra("Mul", scores.row_factor, factor))
    if not varies(factor, QUERY):
        return replace(scores, key_factor=algebra("Mul", scores.key_factor, factor))
    if factor.op == "Cast" and factor.inputs[0].op == "Mul":
        factor = algebra("Mul", *(algebra.cast(x, FLOAT32) for x in factor.inputs[0].inputs))
    if factor.op != "Mul":
        raise Refusal(f"{node} scales each of its probabilities by an amount of its own")
    for part in factor.inputs:
        scores = _times(scores, part, node, masks=True)
    return scores


def _zeroed(scores: Scores, keep: Recipe) -> Scores:
    """Zeroing whole rows, or weights that are masked already, is masking them with -inf."""
    if not varies(keep, KEY):
        return scores if keep is TRUE else scores.then(Action.REPLACE, keep, -math.inf)
    earlier, algebra = scores.changes[:-1], scores.reader.algebra
    if scores.changes and _hides(scores.changes[-1], keep) and not any(map(_may_absorb, earlier)):
        return replace(scores, changes=earlier).then(Action.REPLACE, keep, -math.inf)
    for part in conditions(algebra, keep):
        if varies(part, KEY):
            scores = replace(scores, kept=algebra("And", scores.kept, part))
        else:
            scores = _zeroed(scores, part)
    return scores


def _may_absorb(change: Change) -> bool:
    """Whether it may leave a score finite, but huge."""
    parts = [*change.tensor.walk()] if change.action is Action.ADD else []
    levels = [change.fill, *(part.number for part in parts if part.op == "Constant")]
    is_given = any(part.op == "Value" and part.dtype != BOOL for part in parts)
    if parts and (choice := two_valued(change.tensor)):
        levels, is_given = [case.number for case in choice[1:]], False
    return is_given or any(_COARSE < abs(level) < math.inf for level in levels)


def _hides(change: Change, keep: Recipe) -> bool:
    """Whether it leaves those scores alone, and puts the others far below them."""
    if change.action is Action.ADD and (choice := two_valued(change.tensor)):
        return choice[0] is keep and choice[1].number == 0 and choice[2].number <= ABSORBING
    return change.action is Action.REPLACE and change.tensor is keep and change.fill <= ABSORBING


@folds_after(RENORMALISE)
def renormalised(scores: Scores, step: Step) -> Scores:
    """p m / (Σ p m + ε) == softmax(s + log(m + ε)) m / (m + ε), as Σ p == 1"""
    node, algebra, epsilon = step.node, scores.reader.algebra, step.node.attributes["epsilon"]
    if not scores.is_key_axis(*node.attributes["axes"]) or scores.sinks or scores.division:
        raise Refusal(f"{node} normalises its probabilities again, in another way")
    if scores.row_factor is not ONE and not epsilon:  # it cancels, unless it is 0
        scores = _zeroed(replace(scores, row_factor=ONE), algebra.cast(scores.row_factor, BOOL))
    kept, factor = scores.kept, scores.key_factor
    if kept is TRUE and factor is ONE and not epsilon:
        return scores
    # An earlier fill may absorb the logarithm, or leave no weight to the keys that are kept here.
    if scores.row_factor is ONE and any(map(_may_absorb, scores.changes)):
        return replace(scores, division=Division(epsilon, node.attributes["guarded"]))
    if scores.row_factor is not ONE or (epsilon and kept is not TRUE and factor is not ONE):
        raise Refusal(f"{node} normalises its probabilities again after several masks")
    shifted = algebra("Add", factor, number(epsilon))
    if factor is not ONE:
        scores = replace(scores, key_factor=ONE).then(Action.ADD, algebra("Log", shifted))
    if not epsilon:
        scores = replace(scores, kept=TRUE, safe=scores.safe or node.attributes["guarded"])
        return replace(scores, notes=(_UNDERFLOW,)).then(Action.REPLACE, kept, -math.inf)
    faint = number(math.log(epsilon / (1 + epsilon)))
    scores = scores.then(Action.ADD, algebra("Where", kept, number(0), faint))
    return _times(scores, algebra("Div", factor, shifted), node)


def divided(algebra: Algebra, sums: Recipe, division: Division) -> Recipe:
    """From the product with a V whose last column holds ones."""
    width = sums.shape[3] - 1
    x, total = (
        recipe.cast(recipe.narrow(sums, 3, *cut), FLOAT32) for cut in ((0, width), (width, 1))
    )
    total = algebra("Add", total, number(division.epsilon))
    x = algebra("Div", x, total)
    if division.guarded:
        x = algebra("Where", algebra("Greater", total, number(0)), x, number(0))
    return recipe.cast(x, sums.dtype)


def absorbed_sums(scores: Scores) -> Scores:
    """For exp(s - logsumexp(s)). In a row that a huge fill masks whole, that fill absorbs the
    logarithm, so each of the best keys has a weight of 1, and they add up to their number."""
    algebra, total = scores.reader.algebra, number(0)
    for change in scores.changes:
        tensor, fill = change.tensor, number(change.fill)
        if change.action is Action.ADD:
            total = algebra("Add", total, tensor)
        else:
            total = (
                algebra("Where", tensor, total, fill)
                if change.action is Action.REPLACE
                else algebra("Max", total, fill)
            )
    levels = [part.number for part in total.walk() if part.op == "Constant"]
    if any(-_ABSORBS_SUMS <= level < -_COARSE for level in levels):
        raise Refusal("its mask's fill rounds the logarithm of a sum, so it is no true softmax")
    is_given = any(part.op == "Value" and is_float(part.dtype) for part in total.walk())
    if not is_given and not any(-math.inf < level < -_ABSORBS_SUMS for level in levels):
        return scores
    total = scores.reader.reuse(total)
    total = recipe.expand(total, (*(total.shape or (1, 1, 1))[:KEY], scores.size("j")))
    top = recipe.row_maximum(total)
    count = recipe.row_sum(algebra.cast(algebra("Not", algebra("Less", total, top)), FLOAT32))
    is_absorbed = algebra("Less", top, number(-_ABSORBS_SUMS))
    factor = algebra("Where", is_absorbed, count, ONE)
    return replace(scores, row_factor=algebra("Mul", scores.row_factor, factor))
