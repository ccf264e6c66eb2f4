"""What the matcher returns for each place that it looks at."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import Node, Value
from fusion_pass.op.attention import Attention

MAX_CHAIN = 64  # nodes followed in a row, on any one side of a Softmax


class Masks(Enum):
    """How a target wants its masks."""

    OPAQUE = auto()  # as the tensors that they are
    NAMED = auto()  # in parts, such as a causal band and key padding
    INDEXED = auto()  # likewise, with labels and tables for what would be Sq × Sk
    CHECKED = auto()  # in parts, and a run fails if a mask of one column would be stretched


class Refusal(Exception):
    """A site is left alone. The message completes "left alone: ..." in the user's terms."""


@dataclass(frozen=True)
class Site:
    anchor: Node  # the Softmax, or a stock attention node
    attention: Attention[Recipe]
    result: Recipe  # stands for the fused op's output
    replacements: tuple[tuple[Value, Recipe], ...]  # the attention's own output comes first
    last_product: Node  # the source's node that multiplies by V
    early_scale: float = 1.0  # the part of the scale that the source applies before QKᵀ
    notes: tuple[str, ...] = ()
    safe: bool = True  # a row of -inf gives zeros in the source too, rather than NaN
    has_wide_scores: bool = False  # the source computes QKᵀ in float32
    presents: tuple[Recipe, ...] = ()  # stand for the op's present key and value, if it has a cache
    # Replaced tensors that the source's own op leaves unspecified in part, each with where.
    unspecified: tuple[tuple[Value, Recipe], ...] = ()

    @property
    def output(self) -> Value:
        """The tensor of the source that the op's result replaces."""
        return self.replacements[0][0]

    @property
    def dense_tensors(self) -> list[Recipe]:
        """The masks and biases that grow as Sq × Sk."""
        at_least = self.anchor.graph.facts.at_least
        after = (part for _, x in self.replacements for part in x.walk())
        reduced = (part.inputs[0] for part in after if part.op == "RowMaximum")
        wide = (x for x in (*self.attention.extras, *reduced) if len(x.shape) == 4)
        return [x for x in wide if not any(at_least(1, size) for size in x.shape[2:])]

    @property
    def is_dense(self) -> bool:
        return bool(self.dense_tensors)

    @property
    def caches(self) -> dict[Value, Value]:
        """Each past that is an input, with the output that holds its present."""
        pasts = (
            x.value if x else None for x in (self.attention.past_key, self.attention.past_value)
        )
        outputs = {x: value for value, x in self.replacements if value.is_output}
        return {
            past: outputs[present]
            for past, present in zip(pasts, self.presents, strict=False)
            if past and past.producer is None and past.load is None and present in outputs
        }


@dataclass(frozen=True)
class Miss:
    anchor: Node
    reason: str


def require_private(value: Value, what: str, *allowed: Node) -> None:
    """Refuses if anything but the `allowed` nodes needs a tensor that the op will never build."""
    if value.is_output:
        raise Refusal(f'its {what} are also the graph output "{value.name}"')
    for node in value.readers:
        if node not in allowed:
            raise Refusal(f"its {what} are also used by {node}")
