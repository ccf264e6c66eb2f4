"""One decoding step with the cache in place, beside GroupQueryAttention and the memory's speed."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnxruntime

import fusion_pass
from fusion_pass.verify.compare import difference
from models.generating import grouped_node
from models.net import Net
from tools.bench.peak import Bandwidth
from tools.bench.tables import milliseconds, print_table
from tools.bench.turns import medians

# The batch, heads, KV heads, head size and past.
ROWS = [(1, 32, 8, 128, 4096), (1, 32, 8, 128, 32768), (8, 32, 8, 128, 4096), (1, 9, 3, 64, 4096)]
_COLD = 512 << 20  # so many bytes of caches take turns, so that each comes from memory
INT8 = {
    **{"cache": np.int8, "more": dict.fromkeys((12, 13), np.float32([0.03]))},
    **{"kv_cache_bit_width": 8, "k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"},
}
_TYPES = {
    "float32": {},
    "float16": {"dtype": np.float16},
    "int8": INT8,
}


def _session(model: onnx.ModelProto, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return fusion_pass.ort_session(model, options=options)


def _bound(session: onnxruntime.InferenceSession, feed: dict) -> Callable[[], np.ndarray]:
    binding, wrap = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
    values = {name: wrap(x) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    output, *presents = (x.name for x in session.get_outputs())
    result = np.zeros_like(feed["q"])
    shared = [values[name] for name in ("past_key", "past_value") if name in values]
    for name, value in zip([output, *presents], [wrap(result), *shared], strict=True):
        binding.bind_ortvalue_output(name, value)

    def run(_alive: object = (values, feed)) -> np.ndarray:
        session.run_with_iobinding(binding)
        return result

    return run


def _medians(
    entrants: list[list[Callable]], rounds: int, bandwidth: Bandwidth
) -> tuple[list[float], float]:
    """Each entrant's seconds, and the bytes a second that a plain read gets meanwhile."""
    rates: list[float] = []
    seconds = medians(entrants, rounds, lambda: rates.append(bandwidth.measure()))
    return seconds, statistics.median(rates)


def _step(
    row: tuple[int, ...], new: int, kind: str, threads: int
) -> tuple[list[list[Callable]], int]:
    """The runs of GroupQueryAttention and of ours, on the same buffers, and the cache's bytes."""
    (batch, heads, kv_heads, size, past), form = row, _TYPES[kind]
    model = grouped_node(heads, kv_heads, size, rotated=size, table_rows=past + new, **form)
    sessions = [_session(x, threads) for x in (model, fusion_pass.fuse(model, verify=False).model)]
    normal, dtype = (
        partial(np.random.default_rng(0).standard_normal, dtype=np.float32),
        form.get("dtype", np.float32),
    )
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    feed = {name: normal((batch, new, n * size)).astype(dtype) for name, n in counts.items()}
    feed |= {
        "last": np.full(batch, past + new - 1, np.int32),
        "total": np.array(past + new, np.int32),
    }
    cache = normal((batch, kv_heads, past + new, size))
    cache = (cache * 30).astype(np.int8) if kind == "int8" else cache.astype(dtype)
    copies = range(max(1, _COLD // (2 * cache.nbytes)))
    feeds = [feed | {"past_key": cache.copy(), "past_value": cache.copy()} for _ in copies]
    entrants = [[_bound(session, own) for own in feeds] for session in sessions]
    assert difference(entrants[1][0](), entrants[0][0]()) < (1e-4 if kind == "float32" else 3e-2)
    return entrants, 2 * cache.nbytes


def _layouts(row: tuple[int, ...], threads: int) -> tuple[list[list[Callable]], int]:
    """Ours on plain K and V, stored as bhsd and as bshd."""
    (batch, heads, kv_heads, size, past), entrants = row, []
    rng = np.random.default_rng(0)
    data = rng.standard_normal((batch, kv_heads, past, size), np.float32)
    query = rng.standard_normal((batch, heads, 1, size), np.float32)
    for order in ((0, 1, 2, 3), (0, 2, 1, 3)):
        net, stored = Net(), data.transpose(order)
        q = net.input("q", query.shape)
        k, v = (net.Transpose(net.input(name, stored.shape), perm=order) for name in "kv")
        k, v = (net.repeat_heads(x, kv_heads, heads // kv_heads) for x in (k, v))
        model = net.model(net.attention(q, k, v, lambda s, net=net: net.Mul(s, size**-0.5)))
        session = _session(fusion_pass.fuse(model, verify=False).model, threads)
        copies = range(max(1, _COLD // (2 * data.nbytes)))
        entrants.append(
            [_bound(session, {"q": query, "k": stored.copy(), "v": stored.copy()}) for _ in copies]
        )
    assert difference(entrants[1][0](), entrants[0][0]()) < 1e-4
    return entrants, 2 * data.nbytes


def report(threads: int, rounds: int, only: list[str]) -> None:
    bandwidth, ratios = Bandwidth(threads), []

    def cells(row: tuple[int, ...], runs: list[list[Callable]], size: int) -> list[str]:
        (theirs, ours), rate = _medians(runs, rounds, bandwidth)
        ratios.append(theirs / ours)
        share = f"{size / ours / rate:.0%} of {rate / 1e9:.0f}"
        return [
            "{}, {}/{} × {}, {}".format(*row),
            *map(milliseconds, (theirs, ours)),
            f"{theirs / ours:.2f}×",
            share,
        ]

    first, last = "B, H/KV heads × D, past", ["Ratio", "Of the bandwidth, GB/s"]
    headings = [first, "GroupQueryAttention", "Ours", *last]
    if not only or "step" in only:
        print_table(headings, (cells(row, *_step(row, 1, "float32", threads)) for row in ROWS))
        print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}×\n")
    if not only or "others" in only:
        cases = [(1, "float16"), (1, "int8"), *((new, "float32") for new in (2, 4, 8, 64))]
        rows = (
            [new, kind, *cells(ROWS[0], *_step(ROWS[0], new, kind, threads))] for new, kind in cases
        )
        print_table(["New tokens", "Cache", *headings], rows)
    if not only or "layouts" in only:
        print_table(
            [first, "bhsd", "bshd", *last], (cells(row, *_layouts(row, threads)) for row in ROWS)
        )
