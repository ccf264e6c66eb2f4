"""Altered copies of a model's inputs, to go with the altered copies of the model."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fusion_pass.graph.view import HALVES, Array, Feed, Value, is_float


def widened_feed(feed: Feed) -> dict[str, Array]:
    return {
        name: x.astype(np.float32) if getattr(x, "dtype", None) in HALVES else x
        for name, x in feed.items()
    }


def nudged_inputs(
    feed: Feed, values: Iterable[Value], size: float, rng: np.random.Generator
) -> Feed:
    """With each element of those tensors that are inputs moved at random, by up to `size` of it."""
    names = {value.name for value in values if is_float(value.dtype)} & feed.keys()
    noise = {name: rng.uniform(1 - size, 1 + size, feed[name].shape) for name in sorted(names)}
    moved = {name: np.asarray(feed[name] * x).astype(feed[name].dtype) for name, x in noise.items()}
    return {**feed, **moved}
