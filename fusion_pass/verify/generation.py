"""Runs a decoder for several steps, each on the cache that the one before has left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from fusion_pass.errors import MismatchError, ModelError
from fusion_pass.graph.view import Array, Feed, Graph, is_float
from fusion_pass.match.site import Site
from fusion_pass.verify import counts
from fusion_pass.verify.compare import difference
from fusion_pass.verify.samples import Sampler
from fusion_pass.verify.subject import Run, Subject

_NEW_TOKENS = (7, 1, 1, 3)  # a prompt, two steps of decoding, and a chunk
STEPS = len(_NEW_TOKENS)
_CAPACITY = 16
_TOLERANCE = 1e-5  # both runs are the same model's


class Generation:
    def __init__(self, view: Graph, sites: Sequence[Site], sampler: Sampler) -> None:
        self._sampler = sampler
        own = [site for site in sites if site.anchor.graph is view and site.caches]
        self._presents = {a.name: b.name for site in own for a, b in site.caches.items()}
        self._axes = {
            x.name: site.attention.cache.order.index("s") for site in own for x in site.caches
        }
        self._can_share = all(site.attention.extent for site in own)
        # Whether the source, too, keeps its tokens in a buffer of one size.
        self._has_capacity = any(node.op == counts.SCATTER for node in view.nodes) or any(
            isinstance(view.shape(x)[self._axes[x.name]], int) for site in own for x in site.caches
        )

    def apart(self, run: Run) -> Iterator[tuple[Feed, dict[str, Array]]]:
        """Each step's inputs and outputs, with each present a new tensor. Raises ModelError."""
        caches: dict[str, Array] = {}
        for step, new in enumerate(_NEW_TOKENS if self._presents else ()):
            before = sum(_NEW_TOKENS[:step])
            sample = self._sampler.step(new, before, _CAPACITY if self._has_capacity else before)
            feed = self._sampler.feed(sample, self._sampler.inputs) | caches
            yield feed, (outputs := run(feed))
            caches = {past: outputs[present] for past, present in self._presents.items()}

    def check_shared(self, fused: Subject) -> bool:
        """Whether the model was run with each past and present in one buffer. Raises MismatchError
        if that gives other results than with two."""
        run = fused.sharing_runner(self._presents) if self._presents and self._can_share else None
        if run is None:
            return False
        buffers: dict[str, Array] = {}
        try:
            for feed, want in self.apart(fused.runner()):
                buffers = buffers or {name: self._buffer(name, feed[name]) for name in self._axes}
                got = run({**feed, **buffers})
                for past, present in self._presents.items():
                    rows = np.arange(want[present].shape[self._axes[past]])
                    got[present] = buffers[past].take(rows, self._axes[past])
                if (error := difference(got, want)) > _TOLERANCE:
                    raise MismatchError(f"with its cache in one buffer, it differs by {error:.1e}")
        except ModelError as error:
            raise MismatchError(f"with its cache in one buffer, it fails: {error}") from error
        return True

    def _buffer(self, name: str, past: Array) -> Array:
        """Rows that hold no token yet are NaN, which shows if they are read."""
        if self._has_capacity:
            return past.copy()
        shape = [_CAPACITY if axis == self._axes[name] else n for axis, n in enumerate(past.shape)]
        return np.full(shape, np.nan if is_float(past.dtype) else 0, past.dtype)
