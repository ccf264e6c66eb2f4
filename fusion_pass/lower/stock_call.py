"""An attention reduced to what ONNX's stock ops take: Q, K, V, a scale and one dense mask.

A spelling names a tensor's axes in einops' way, with these letters: b for the batch, h for KV
heads, g for the query heads that share one, i for queries, j for keys, d for the features of Q and
K, and e for those of V. So "b i hgd" is a query with its heads merged.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import FALSE, Algebra, equals
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size, product
from fusion_pass.graph.view import BOOL, FLOAT32, HALVES
from fusion_pass.lower.additive import wants_zeros
from fusion_pass.lower.compaction import OLDEST_OPSET, compaction, reordered
from fusion_pass.lower.stock_mask import MaskJoiner, suits_halves, with_hiding_fills
from fusion_pass.match.site import Site
from fusion_pass.op.attention import Layout, Operand, Term
from fusion_pass.op.decomposition import LOWEST
from fusion_pass.op.layouts import split

_QUERY = {"b": "b", "h": "hg", "s": "i", "d": "d"}
_KEY = {"b": "b", "h": "h", "s": "j", "d": "d"}
_VALUE, _OUTPUT = _KEY | {"d": "e"}, _QUERY | {"d": "e"}


class StockCall:
    def __init__(self, site: Site, *, halves: bool, unspecified_padding: bool, opset: int) -> None:
        """With `halves`, 16-bit tensors may reach the op as they are, if the mask allows that."""
        attention = site.attention
        if unspecified_padding:
            attention = replace(attention, terms=with_hiding_fills(attention.terms))
        self.attention, self._site = attention, site
        self._algebra = Algebra(facts := site.anchor.graph.facts)
        halves &= not site.has_wide_scores and suits_halves(attention.terms)
        halves &= attention.scales is None  # Q times such a factor might overflow
        self.dtype = site.result.dtype if halves else FLOAT32

        query, key, value = (split(facts, x) for x in attention.matrices)
        self._output = split(facts, Operand(site.result, attention.output))
        batch, heads, queries, width = _sizes(self._output)
        kv_heads = facts.stretched([_sizes(key)[1], _sizes(value)[1]])
        if isinstance(heads, int) and not isinstance(kv_heads, int):  # the ops want a fixed number
            key, value, kv_heads = self._repeated(key, heads), self._repeated(value, heads), heads
        keys, depth = _sizes(key)[2:]
        self._compaction = None
        if (
            unspecified_padding
            and queries == keys
            and attention.sinks is None
            and opset >= OLDEST_OPSET
        ):
            self._compaction = compaction(self._algebra, attention.terms, batch, keys)
        if self._compaction:
            self.attention = attention = replace(attention, terms=(Term(right=0, fill=LOWEST),))
        self.mask = MaskJoiner(self._algebra, queries, keys).join(
            attention, halves=self.dtype in HALVES, unspecified_padding=unspecified_padding
        )
        group = facts.quotient(heads, kv_heads, exact=True)
        keys_and_sink = keys + (attention.sinks is not None)
        sizes = batch, kv_heads, group, queries, keys_and_sink, depth, width
        self.size: dict[str, Size] = dict(zip("bhgijde", sizes, strict=True))
        self.scale = abs(attention.scale)
        self._query = self._scaled(self._filled(query, (batch, heads, queries, depth)))
        self._key = self._with_sink(self._filled(key, (batch, kv_heads, keys, depth)))
        self._value = self._with_sink(self._filled(value, (batch, kv_heads, keys, width)))

    def query(self, spelling: str) -> Recipe:
        return self._respelled(self._query, _QUERY, spelling)

    def key(self, spelling: str) -> Recipe:
        return self._respelled(self._key, _KEY, spelling)

    def value(self, spelling: str) -> Recipe:
        return self._respelled(self._value, _VALUE, spelling)

    def added(self, *, folded: bool) -> Recipe | None:
        """The mask, as [batch or 1, heads or 1, rows, keys]. If `folded`, the rows are "gi", and
        the op's causal flag cannot be used."""
        if self.mask.added is None or (self.mask.only_causal and not folded):
            return None
        size, x = dict(self.size), self._algebra.cast(self.mask.added, self.dtype)
        size["b"], heads = x.shape[:2]
        if not folded:
            return recipe.expand(x, (size["b"], heads, size["i"], size["j"]))
        if heads == 1:
            size["h"], x = 1, recipe.expand(x, [size[axis] for axis in "bgij"])
        else:
            x = recipe.expand(x, self._shape("b hg i j", size))
        return recipe.reshape(x, self._shape("b h gi j", size))

    def raw_output(self, spelling: str) -> Recipe:
        """A stand-in for the stock op's own output, which the target binds to its node."""
        return recipe.result((self._site.anchor, spelling), self.dtype, self._shape(spelling))

    def output(self, spelling: str) -> Recipe:
        """The site's result, made from the raw output: in the source's type and layout, and with
        zeros in the rows where the source has them."""
        algebra, site, layout = self._algebra, self._site, self._output.layout
        x = self.raw_output(spelling)
        if self._compaction:
            x = reordered(self._rearranged(x, spelling, "bi hge"), self._compaction.back)
            spelling = "bi hge"
        x = self._rearranged(x, spelling, _spelling(layout, _OUTPUT))
        zeroes = wants_zeros(self.attention.terms, safe=site.safe)
        blank = _stored(self.mask.dead, layout) if zeroes else FALSE
        if self.attention.nan_guard:
            blank = algebra("Or", blank, algebra.plain("IsNaN", x, dtype=BOOL))
        x = algebra("Where", blank, recipe.constant(0, self.dtype), x)
        return recipe.reshape(algebra.cast(x, site.result.dtype), site.result.shape)

    def unspecified(self) -> Recipe | None:
        """A tensor like the site's result, with NaN at padded positions and 0 elsewhere."""
        padded = self._compaction.padded if self._compaction else self.mask.padded
        if padded is FALSE:
            return None
        output, result = self._output, self._site.result
        marks = (recipe.constant(x, result.dtype) for x in (float("nan"), 0))
        rows = self._algebra("Where", _stored(padded, output.layout), *marks)
        return recipe.reshape(recipe.expand(rows, output.tensor.shape), result.shape)

    def _repeated(self, x: Operand[Recipe], heads: int) -> Operand[Recipe]:
        """With each head repeated, until there are this many."""
        axis, shape = x.layout.order.index("h"), x.tensor.shape
        before, own, after = shape[:axis], shape[axis], shape[axis + 1 :]
        group = self._algebra.facts.quotient(heads, own, exact=True)
        tensor = recipe.reshape(x.tensor, (*before, own, 1, *after))
        tensor = recipe.expand(tensor, (*before, own, group, *after))
        return replace(x, tensor=recipe.reshape(tensor, (*before, heads, *after)))

    def _filled(self, x: Operand[Recipe], sizes: tuple[Size, ...]) -> Operand[Recipe]:
        """Expanded to these sizes, since the stock ops broadcast no axis of Q, K or V."""
        tensor = self._algebra.cast(x.tensor, self.dtype)
        return replace(x, tensor=recipe.expand(tensor, [sizes[n] for n in x.layout.to_stored]))

    def _scaled(self, query: Operand[Recipe]) -> Operand[Recipe]:
        """Times the scale's sign and any run-time scale, and zeroed in the rows that need it."""
        algebra, attention = self._algebra, self.attention
        factor = recipe.constant(-1 if attention.scale < 0 else 1, FLOAT32)
        if attention.scales is not None:
            factor = algebra("Mul", factor, attention.scales)
        factor = algebra("Where", self.mask.absorbed, recipe.constant(0, FLOAT32), factor)
        if equals(factor, 1):
            return query
        inputs = [query.tensor, _stored(algebra.cast(factor, self.dtype), query.layout)]
        return replace(query, tensor=recipe.make("Mul", inputs, self.dtype, inputs[0].shape))

    def _with_sink(self, x: Operand[Recipe]) -> Operand[Recipe]:
        """A sink is one more key, of zeros, whose score comes from the mask."""
        if self.attention.sinks is None:
            return x
        axis = x.layout.order.index("s")
        shape = [1 if n == axis else size for n, size in enumerate(x.tensor.shape)]
        zeros = recipe.expand(recipe.constant(0, self.dtype), shape)
        return replace(x, tensor=recipe.concat([x.tensor, zeros], axis))

    def _respelled(self, x: Operand[Recipe], letters: Mapping[str, str], spelling: str) -> Recipe:
        tensor, before = x.tensor, _spelling(x.layout, letters)
        if self._compaction:
            rows = "{b}{s} {h}{d}".format_map(letters)
            tensor = reordered(self._rearranged(tensor, before, rows), self._compaction.forth)
            before = rows
        return self._rearranged(tensor, before, spelling)

    @property
    def orders(self) -> list[str]:
        """The order of the axes in which Q, K, V and the output are to be had without a copy."""
        return ["bshd" if self._compaction else x.order for x in self.attention.layouts]

    def _rearranged(self, x: Recipe, before: str, after: str) -> Recipe:
        old, new = ([a for a in text if self.size.get(a, 1) != 1] for text in (before, after))
        if old != new:
            x = recipe.reshape(x, [self.size[axis] for axis in old])
            x = recipe.transpose(x, [old.index(axis) for axis in new])
        return recipe.reshape(x, self._shape(after))

    def _shape(self, spelling: str, size: Mapping[str, Size] | None = None) -> tuple[Size, ...]:
        return tuple(product((size or self.size)[a] for a in axis) for axis in spelling.split())


def _sizes(x: Operand[Recipe]) -> tuple[Size, ...]:
    """Batch, heads, sequence and features."""
    return tuple(x.tensor.shape[axis] for axis in x.layout.to_logical)


def _spelling(layout: Layout, letters: Mapping[str, str]) -> str:
    return " ".join(letters[axis] for axis in layout.order)


def _stored(rows: Recipe, layout: Layout) -> Recipe:
    """A value for each row of scores, transposed to broadcast against a tensor in this layout."""
    return recipe.transpose(rows, layout.to_stored) if rows.shape else rows
