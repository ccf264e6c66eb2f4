"""Reads ONNX Runtime's profile, for the share of a model's time that its attention takes."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.graph.view import Feed

_RUNS = 3
_WITH_BODIES = ("If", "Loop", "Scan")  # whose nodes have events of their own


def attention_share(
    source: onnx.ModelProto, fused: onnx.ModelProto, feed: Feed, threads: int
) -> float:
    """Of the source's time on the CPU, in the kinds of node that the fused model no longer runs.

    The fused model must not be packed, as that changes the shapes of the other nodes too.
    """
    before, after = _microseconds(source, feed, threads), _microseconds(fused, feed, threads)
    return sum(x for kind, x in before.items() if kind not in after) / max(before.total(), 1)


def _microseconds(proto: onnx.ModelProto, feed: Feed, threads: int) -> Counter[str]:
    """By op and shapes, since the runtime's optimiser names its nodes anew in each session."""
    with tempfile.TemporaryDirectory(prefix="fusion-pass-") as folder:
        run = Runner(proto, optimize=True, threads=threads, profile=Path(folder, "profile"))
        for _ in range(1 + _RUNS):
            run(feed)
        events = json.loads(run.end_profile().read_bytes())
    warm = min(x["ts"] + x["dur"] for x in events if x["name"] == "model_run")
    times = Counter[str]()
    for event in (x for x in events if x["cat"] == "Node" and x["ts"] >= warm):
        kind = [event["args"].get(x) for x in ("op_name", "input_type_shape", "output_type_shape")]
        if kind[0] not in _WITH_BODIES:
            times[json.dumps(kind)] += event["dur"]
    return times
