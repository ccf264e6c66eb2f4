"""Makes up inputs for a model, from what its graph does with each of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fusion_pass.graph.kinds import GROUPED
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Size, Symbol, evaluate, symbol_of, symbols_in
from fusion_pass.graph.view import BOOL, Array, Feed, Graph, Unknown, Value, is_float
from fusion_pass.match.site import Site
from fusion_pass.verify import counts
from fusion_pass.verify.uses import copies_of, looks_like_mask, table_size

_LONGEST = 4096  # the search for a length that the model accepts stops here

Group = list[tuple[Value, int]]  # axes of the inputs that are given one size


@dataclass(frozen=True)
class Trial:
    batch: int
    length: int
    padding: str  # "right", "left" or "none"


TRIALS = (Trial(2, 9, "right"), Trial(3, 21, "left"), Trial(1, 56, "none"))
LONG = Trial(1, 256, "none")  # at which the faster modes take their own loops, and can be timed


@dataclass(frozen=True)
class Sample:
    """One choice of the model's free sizes."""

    trial: Trial
    facts: Facts
    known: dict[Symbol, int]
    before: int | None = None  # in a step of generation: the tokens that came before

    def size(self, size: Size) -> int:
        return max(evaluate(self.facts.resolve(size), self.known, self.trial.length), 0)

    def shape(self, value: Value) -> tuple[int, ...]:
        if value.shape is None or value.dtype is None or value.dtype == object:
            raise Unknown(f'"{value.name}" is not a numeric tensor of a known rank')
        return tuple(map(self.size, value.shape))


class Sampler:
    def __init__(self, graph: Graph, sites: Iterable[Site] = (), *, long: bool = False) -> None:
        self.trials = (*TRIALS, LONG) if long else TRIALS
        self.inputs = [value for value in graph.inputs if not value.has_default]
        self._graph = graph
        sites = list(sites)
        self._keys = {n for site in sites for n in _key_counts(site) if n != 1}
        self._foreign = _foreign_lengths(graph.facts, sites)
        biases = (term.bias for site in sites for term in site.attention.terms)
        self._biases = {value for bias in biases if bias for value in bias.values()}
        self._tables = {value: table_size(value) for value in self.inputs}
        self._masks = {v for v in self.inputs if not self._tables[v] and looks_like_mask(v)}
        # GroupQueryAttention may read outside its tensors if their lengths do not fit together,
        # and a cache in place takes the mask's length for the tokens' number.
        self._is_strict = any(node.op == GROUPED for node in graph.all_nodes()) or any(
            op.extent and not (op.starts or op.last) for op in (site.attention for site in sites)
        )
        pasts = {past for node in graph.all_nodes() for past in counts.pasts_of(node)}
        self._past_axes = {(x, 2) for x in self.inputs if pasts.intersection(copies_of(x))}
        for site in sites:
            axis = site.attention.cache.order.index("s")
            self._past_axes -= {(past, 2) for past in site.caches}
            self._past_axes |= {(past, axis) for past in site.caches}

    @property
    def takes_mask(self) -> bool:
        return bool(self._masks)

    def padding_share(self, feed: Feed) -> float:
        """Of the tokens, by the inputs that look like masks with a row for each sequence."""
        masks = [feed[x.name] for x in self._masks if np.ndim(feed.get(x.name, 0)) == 2]
        return sum(int((x == 0).sum()) for x in masks) / max(sum(x.size for x in masks), 1)

    def samples(
        self, trial: Trial, facts: Facts | None = None, *, search: bool = True
    ) -> Iterator[Sample]:
        """Guesses, the most telling first. Only running the model shows which it accepts.

        With `search`, later ones depart from the trial's batch and length.
        """
        facts, tried = facts or self._graph.facts, []
        if self._is_strict:
            n = trial.length
            new, past = {"left": (1, n - 1), "none": (n, n + 2)}.get(trial.padding, (n, 0))
            if search and past:
                yield self._with_past(trial, facts, new, past, past + new)
            yield self._with_past(trial, facts, n, 0, n)
            return
        for by_name in (True, False):  # one name may stand for lengths that must differ
            for guess in self._guesses(trial, facts, self._groups(facts, by_name), search):
                if guess.known not in tried:
                    tried.append(guess.known)
                    yield guess

    def step(self, new: int, before: int, rows: int, others: int | None = None) -> Sample:
        """One sequence's next tokens, with a past of so many rows. `others` is the length of what
        sites without a cache attend to, such as an encoder's output."""
        facts = self._graph.facts
        sample = self._with_past(Trial(1, new, "none"), facts, new, rows, before + new)
        known = dict(sample.known)
        for group in self._groups(facts, by_name=True) if others else ():
            sizes = {facts.resolve((x.shape or ())[axis]) for x, axis in group}
            if not sizes.isdisjoint(self._foreign) and self._past_axes.isdisjoint(group):
                known |= _known([(group, others or new)])
        return replace(sample, known=known, before=before)

    def _with_past(self, trial: Trial, facts: Facts, new: int, rows: int, total: int) -> Sample:
        groups = self._groups(facts, by_name=True)
        batches, totals, lengths = self._kinds(groups)
        chosen = [(g, trial.batch) for g in batches] + [(g, total) for g in totals]
        chosen += [(g, new if self._past_axes.isdisjoint(g) else rows) for g in lengths]
        return Sample(trial, facts, _known(chosen))

    def uneven(self, sample: Sample) -> Iterator[Sample]:
        """Copies of a sample, in each of which one axis differs from the others of its name."""
        facts = sample.facts
        for group in () if self._is_strict else self._groups(facts, by_name=True):
            sizes = dict.fromkeys(facts.resolve((x.shape or ())[axis]) for x, axis in group)
            for size in sizes if len(sizes) > 1 else ():
                usual = sample.size(size)
                is_batch = usual == sample.trial.batch
                for length in [1, usual + 1] if is_batch else [usual + 3, max(usual - 3, 2)]:
                    found = replace(sample, known=sample.known | {symbols_in(size)[0]: length})
                    pairs = ({found.size(a), found.size(b)} for a, b in facts.hints)
                    fits = all(len(pair - {1}) < 2 for pair in pairs)  # or some node would fail
                    # A fused model refuses to stretch a single key; see docs/matching.md.
                    if fits and 1 not in map(found.size, self._keys):
                        yield found

    def _kinds(self, groups: list[Group]) -> tuple[list[Group], list[Group], list[Group]]:
        """Those that look like a batch, like a total length, and like any other length."""
        batches = [
            g
            for g in groups
            if all(axis == 0 for _, axis in g) and any(len(v.shape or ()) > 1 for v, _ in g)
        ]
        # A length that only masks have usually covers a cache as well as the new tokens.
        totals = [g for g in groups if g not in batches and all(v in self._masks for v, _ in g)]
        return batches, totals, [g for g in groups if g not in batches and g not in totals]

    def _guesses(
        self, trial: Trial, facts: Facts, groups: list[Group], search: bool
    ) -> Iterator[Sample]:
        batches, totals, lengths = self._kinds(groups)

        def sample(batch: int, sizes: list[int], total: int) -> Sample:
            chosen = [(g, batch) for g in batches] + [(g, total) for g in totals]
            return Sample(trial, facts, _known([*chosen, *zip(lengths, sizes, strict=False)]))

        n, count = trial.length, len(lengths)
        apart = [n + 2 * index for index in range(count)]
        if search:
            yield sample(trial.batch, apart, sum(apart) or n)
        yield sample(trial.batch, [n] * count, 2 * n)
        yield sample(trial.batch, [n] * count, n)
        # Without a past, this step of decoding would be just one token.
        if search or any(len(x.shape or ()) > 2 for group in lengths[1:] for x, _ in group):
            yield sample(trial.batch, [1] + [n] * count, n + 1)
        if not search:
            return
        for size in (*range(n, _LONGEST), *range(n, 0, -1)):
            found = sample(trial.batch, [size] * count, size)
            if all(found.size(a) == found.size(b) for a, b in facts.hints):
                yield found
                break
        for size in (n, 32, 64):
            yield sample(1, [size] * count, size)

    def _groups(self, facts: Facts, by_name: bool) -> list[Group]:
        """The inputs' free axes, with those known to be equal together, or named alike too."""
        groups: dict[object, Group] = {}
        for value in self.inputs:
            for axis, size in enumerate(value.shape or ()):
                if symbol := symbol_of(facts.resolve(size)):
                    groups.setdefault((by_name and symbol.label) or symbol, []).append(
                        (value, axis)
                    )
        return list(groups.values())

    def feed(self, sample: Sample, values: Iterable[Value]) -> dict[str, Array]:
        """Data for some of the model's inputs, or for tensors inside it."""
        rng = np.random.default_rng([sample.trial.batch, sample.trial.length])
        return {
            value.name: np.asarray(self._data(value, sample, rng)).astype(value.dtype)
            for value in values
        }

    def _data(self, value: Value, sample: Sample, rng: np.random.Generator) -> Array:
        shape, trial = sample.shape(value), sample.trial
        assert value.dtype is not None
        if value.dtype.kind == "i" and len(shape) <= 2:
            numbers = counts.counted(copies_of(value), sample.shape, sample.before)
            if numbers is not None:
                return numbers
        if value.dtype == np.int8 and len(shape) > 2:  # such as a quantised cache
            return rng.integers(-127, 128, shape)
        if table := self._tables.get(value):
            return rng.integers(0, table if table < 4 else table // 2, shape)
        if value in self._masks:
            return _padding(shape, trial.padding)
        if is_float(value.dtype):
            if len(shape) <= 1:  # such as a scale or a temperature
                return rng.uniform(0.5, 1, shape)
            data = rng.standard_normal(shape, np.float32)
            if value in self._biases:
                return np.where(
                    _padding(shape, trial.padding),
                    data,
                    -65504.0 if value.dtype.itemsize < 4 else np.finfo(np.float32).min,
                )
            return data
        if value.dtype == BOOL:
            # A flag may choose the branch that reads the cache, which a prompt does not have.
            is_off = sample.before == 0 and np.prod(shape) == 1
            return np.full(shape, trial.padding != "left" and not is_off)
        reorders = any(n.op == "Gather" and n.optional(1) is value for n in value.readers)
        if len(shape) == 1 and shape[0] == trial.batch and not reorders:
            return np.asarray(_padding((trial.batch, trial.length), trial.padding).sum(axis=1))
        return np.arange(shape[0]) if len(shape) == 1 else np.ones(shape)


def _known(chosen: Iterable[tuple[Group, int]]) -> dict[Symbol, int]:
    return {
        symbol: size
        for group, size in chosen
        for value, axis in group
        for symbol in symbols_in((value.shape or ())[axis])
    }


def _foreign_lengths(facts: Facts, sites: Iterable[Site]) -> set[Size]:
    """Those of cross-attention's keys and of their masks."""
    keys, queries = set[Size](), set[Size]()
    for site in sites:
        query = site.attention.query
        queries.add(facts.resolve(query.tensor.shape[query.layout.order.index("s")]))
        keys.update(() if site.caches else map(facts.resolve, _key_counts(site)))
    return keys - queries


def _key_counts(site: Site) -> list[Size]:
    """The lengths of K, of V, and of the masks that a run checks against them."""
    attention = site.attention
    own = [x.tensor.shape[x.layout.order.index("s")] for x in (attention.key, attention.value)]
    parts = (part for tensor in attention.extras for part in tensor.walk())
    return own * (not attention.has_cache) + [
        part.shape[-1] for part in parts if part.op == "SameLength"
    ]


def _padding(shape: tuple[int, ...], side: str) -> Array:
    """True for real tokens. The lengths run evenly from all of the last axis to an eighth of it."""
    lengths = np.linspace(shape[-1], max(shape[-1] / 8, 1), shape[0]).round()
    real = np.arange(shape[-1]) < lengths.reshape(-1, *[1] * (len(shape) - 1))
    real = real[..., ::-1] if side == "left" else real | (side == "none")
    return np.broadcast_to(real, shape)
