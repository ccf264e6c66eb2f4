"""Nodes that read only some of a tensor's tokens: masked pooling, and heads that pick positions.

Each rule gives those tokens as a mask that broadcasts to [batch, 1, 1, length]. The node's result
is the same if all the others are zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import KEY, Algebra
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.rule_table import RuleTable
from fusion_pass.graph.shapes.contraction import PRODUCTS, contraction
from fusion_pass.graph.shapes.rules import shape_of
from fusion_pass.graph.shapes.sizes import Size, evaluate, product
from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import BOOL, INT64, Node, Unknown, Value, normal_axis, static
from fusion_pass.match.layouts.axes import RESHAPES
from fusion_pass.passes.packing.batch import Batch, by_token, from_tokens
from fusion_pass.passes.packing.keep import anywhere
from fusion_pass.passes.packing.padding import upstream
from fusion_pass.passes.packing.tokens import Tokens, by_label, place

_LONG = 1 << 16  # stands in for a length that is not fixed


@dataclass(frozen=True)
class Reading:
    node: Node
    index: int  # of the input that has the tokens
    tokens: Tokens
    batch: Batch
    late: Container[Value]  # what is known only once some attention has run

    @property
    def algebra(self) -> Algebra:
        return Algebra(self.batch.facts)

    def early(self, value: Value) -> Recipe:
        if value in self.late:
            raise Unknown
        return recipe.existing(self.node.graph, value)


READERS = RuleTable[Callable[[Reading], Recipe]]()
reads = READERS.add


@reads("Mul")
def _times_a_mask(x: Reading) -> Recipe:
    factor = place(x.node, x.node[x.index], x.tokens).inputs[1 - x.index]
    return _where(x, x.node[1 - x.index], factor, is_zero=False)


@reads("Where")
def _chosen_by_a_mask(x: Reading) -> Recipe:
    # A guard for the rows that see no key, as in our op's body, passes nearly every token.
    origins = (value.producer for value in upstream([x.node[0]]))
    if not x.index or any(node and node.op == "ReduceMax" for node in origins):
        raise Unknown
    condition = place(x.node, x.node[x.index], x.tokens).inputs[0]
    return _where(x, x.node[0], condition, is_zero=x.index == 2)


@reads(*PRODUCTS)
def _weighted_by_a_mask(x: Reading) -> Recipe:
    labels, other = contraction(x.node).labels, 1 - x.index
    weights = by_label(x.node, x.node[other], labels[other], labels[x.index], x.tokens)
    if x.index > 1 or weights is None:
        raise Unknown
    return _where(x, x.node[other], weights, is_zero=False)


def _where(x: Reading, mask: Value, tokens: Tokens, *, is_zero: bool) -> Recipe:
    """The tokens for which some element of the mask is, or is not, zero."""
    # Where one of these has a zero, so has its result.
    copies = RESHAPES | {"Expand", "Tile"} | (set() if is_zero else {"Cast", "Mul"})
    if not x.batch.holds(tokens) and not x.batch.is_checked:
        raise Unknown
    with suppress(Unknown, LookupError):
        while (node := mask.producer) and node.op in copies:
            index = node.op == "Mul" and not _is_given(x, node[0])
            mask, tokens = node[index], place(node, mask, tokens).inputs[index]
    rows = by_token(x.early(mask), tokens)
    width = product(rows.shape[2:])
    # Any factor would do, but one that is not a mask would only keep every token in.
    if tokens.length == 1 or not _is_given(x, mask) or (width != 1 and mask.dtype != BOOL):
        raise Unknown
    rows = recipe.reshape(
        rows,
        [tokens.batch, 1, tokens.length, width]
        if width != 1
        else [tokens.batch, 1, 1, tokens.length],
    )
    found = x.algebra("Not", rows) if is_zero else recipe.cast(rows, BOOL)
    return found if width == 1 else recipe.transpose(anywhere(x.algebra, found), [0, 1, 3, 2])


def _is_given(x: Reading, value: Value) -> bool:
    return value not in x.late and not upstream([value]).isdisjoint(x.node.graph.inputs)


@reads("Slice")
def _a_few_in_a_row(x: Reading) -> Recipe:
    cut = cuts(x.node)[x.tokens.axis]
    if x.index or x.tokens.is_merged or cut.start is None or cut.length is None or cut.step != 1:
        raise Unknown
    return _run_of(x, cut.start, cut.length)


def _run_of(x: Reading, start: Size, count: Size) -> Recipe:
    if 2 * evaluate(count, {}, _LONG) > evaluate(x.batch.length, {}, _LONG):
        raise Unknown
    position = recipe.positions(KEY, x.batch.length)
    before = x.algebra("Less", position, recipe.size(start + count))
    after = x.algebra("Less", recipe.size(start - 1), position)
    return x.algebra("And", before, after) if start != 0 else before


@reads("Gather", "GatherElements", "GatherND")
def _by_index(x: Reading) -> Recipe:
    """The same op on the tokens' own numbers shows which it takes."""
    node, tokens, shape = x.node, x.tokens, shape_of(x.node)
    axis = normal_axis(
        node.attributes.get("axis", node.attributes.get("batch_dims", 0)), len(shape)
    )
    indexed = range(len(shape)) if node.op == "GatherElements" else range(axis, axis + 1)
    if node.op == "GatherND":
        indexed = range(axis + static(shape_of(node, 1)[-1]))
    if x.index or tokens.axis not in indexed:
        raise Unknown
    if node.op == "Gather" and not tokens.is_merged and (only := node[1].number) is not None:
        return _run_of(x, int(only) + tokens.length * (only < 0), 1)
    numbers = [x.batch.size, x.batch.length, *[1] * len(tokens.others(shape))]
    source = from_tokens(recipe.reshape(x.batch.numbers(), numbers), tokens)
    full = [
        n if i in indexed and i not in (tokens.axis, tokens.batch_axis) else source.shape[i]
        for i, n in enumerate(shape)
    ]
    unknown = (x.batch.facts.axis(Value("", None), 0),)  # a count that is never computed
    inputs = [recipe.expand(source, full), x.early(node[1])]
    taken = recipe.make(node.op, inputs, INT64, (*unknown, *unknown), axis=axis)
    taken = recipe.make("Reshape", [taken], INT64, unknown)
    blank = recipe.expand(recipe.size(-1), [product(x.batch.shape)])
    marked = recipe.make("ScatterElements", [blank, taken, taken], INT64, blank.shape)
    return x.algebra("Less", recipe.size(-1), recipe.reshape(marked, x.batch.shape))
