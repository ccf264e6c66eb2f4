"""Batches with every kind of padding, and the comparison at their real tokens."""

import itertools

import numpy as np

import fusion_pass
from fusion_pass.formats.onnx.verify.variants import exposing
from tests.support import assert_close, nodes, run, session

PADDINGS = {
    "right": ["111111111", "111100000", "100000000"],
    "left": ["111111111", "000001111", "000000001"],
    "holes": ["101100101", "010000010", "001110000"],
    "an empty row": ["111000000", "000000000", "111111100"],
    "only empty rows": ["000000000"] * 3,
    "none": ["111111111"] * 3,
    "one text": ["0111100"],
    "one token": ["1"],
}


def feed_of(rows):
    mask = np.array([list(map(int, row)) for row in rows])
    return {
        "input_ids": np.random.default_rng(0).integers(0, 50, mask.shape),
        "attention_mask": mask,
    }


FEEDS = [*map(feed_of, PADDINGS.values())]


def packed_sites(result):
    return sum(site.packed for site in result.report.sites)


def notes(result):
    return "; ".join(result.report.notes)


def tokens_computed(model, feed):
    """By the last attention."""
    name = [node for node in nodes(model) if node.op_type == "SDPA"][-1].input[0]
    query = session(exposing(model, [name])).run([name], feed)[0]
    return query.shape[0] * query.shape[1]


def checked(source, feeds=FEEDS, tolerance=2e-5, **options):
    """Fuses it, and compares it with and without the library. Packed padding must be zeros."""
    result = fusion_pass.fuse(source, verify=False, **options)
    assert "bug" not in notes(result)
    wanted = [run(source, feed) for feed in feeds]
    for feed, want in zip(feeds, wanted, strict=True):
        for x in want if "zeros at the padded" in notes(result) else ():
            if x.shape[:2] == feed["attention_mask"].shape:
                x[feed["attention_mask"] == 0] = 0
    for library, optimize in itertools.product((True, False), repeat=2):
        own = session(result.model, library=library, optimize=optimize)
        for feed, want in zip(feeds, wanted, strict=True):
            assert_close(own.run(None, feed), want, tolerance)
    return result
