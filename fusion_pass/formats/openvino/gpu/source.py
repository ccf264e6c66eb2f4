"""Writes the kernel's source for one op: macros for its features, and then the files themselves.

Only numbers go into the macros, never a name from the model.
"""

from __future__ import annotations

import math
from importlib.resources import files

import numpy as np

from fusion_pass.formats.openvino.gpu.tiles import Limits, Tiles
from fusion_pass.op.attention import Action, Attention, Term
from fusion_pass.op.features import VERSION_1

ACCEPTS = VERSION_1
ENTRY = "attention"
SIZES = 3  # the input that holds the true sizes
_FILES = ("tensors", "softmax", "skipping", "prefill", "decode", "attention")
_ACTIONS = {Action.ADD: "ADDED", Action.REPLACE: "REPLACED", Action.FLOOR: "FLOORED"}
_FAR = 2**31 - 1


def kernel_source(attention: Attention[int], tiles: Tiles, limits: Limits) -> str:
    """The attention's tensors are the numbers of the kernel's inputs."""
    macros = _feature_macros(attention) | _tile_macros(tiles, limits)
    header = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    folder = files("fusion_pass") / "kernels" / "opencl"
    return header + "".join((folder / f"{name}.cl").read_text("utf-8") for name in _FILES)


def work_size(attention: Attention[int], tiles: Tiles) -> str:
    """The number of items, in the GPU plugin's arithmetic on the output's axes."""
    size = dict(zip(attention.output.order, "BFYX", strict=True))
    rows = f"(({size['s']}+{tiles.queries - 1})/{tiles.queries})"
    parts = f"((X+{tiles.columns - 1})/{tiles.columns})"
    return f"{rows}*{parts}*{size['b']}*{size['h']}*{tiles.items}"


def _feature_macros(attention: Attention[int]) -> dict[str, object]:
    inputs = sorted({SIZES, *attention.inputs.values()})
    layouts = dict(zip(("QUERY", "KEY", "VALUE", "OUTPUT"), attention.layouts, strict=True))
    return {
        "EACH_INPUT(X)": " ".join(f"X({n})" for n in inputs),
        "EACH_TERM(X)": " ".join(map(_term, attention.terms)),
        "HAS_TERMS": int(bool(attention.terms)),
        **{
            f"{name}_{axis.upper()}": layout.order.index(axis)
            for name, layout in layouts.items()
            for axis in "bhs"
        },
        "SCALE": _float(attention.scale),
        "SCALES": _element(attention.scales, "1.0f"),
        "SOFTCAP": _float(attention.softcap),
        "SINKS": _element(attention.sinks, _float(-math.inf)),
        "NAN_GUARD": int(attention.nan_guard),
        "FAST_EXPONENTIAL": int(attention.precision != "fp32"),
    }


def _tile_macros(tiles: Tiles, limits: Limits) -> dict[str, object]:
    return {
        "ITEMS": tiles.items,
        "DOWN": tiles.down,
        "ACROSS": tiles.across,
        "ROWS": tiles.rows,
        "QUADS": tiles.quads,
        "TILE_QUERIES": tiles.queries,
        "TILE_KEYS": tiles.keys,
        "SLICE_QUADS": tiles.slice_quads,
        "SLICE_KEYS": tiles.slice_keys,
        "TILE_MEMORY": tiles.tile_memory,
        "LOCAL_MEMORY": tiles.memory,
        "SHARED_HEADS": tiles.shared_heads,
        "LEAST_GROUPS": limits.compute_units // 4,
        "STAGING": '_Pragma("unroll")' if tiles.roomy else '_Pragma("unroll 1")',
        "PRODUCT": '_Pragma("unroll 4")' if tiles.roomy else '_Pragma("unroll 1")',
    }


def _term(term: Term[int]) -> str:
    keep = [_element(term.mask, "true")]
    if term.left is not None:
        keep.append(f"distance >= {_whole(-term.left)}")
    if term.right is not None:
        keep.append(f"distance <= {_whole(term.right)}")
    gain = [] if term.bias is None else [f"AT({term.bias})"]
    if term.slopes is not None:
        gain.append(f"AT({term.slopes}) * {'fabs' * term.absolute}((float)distance)")
    fields = (
        _ACTIONS[term.action],
        _float(term.fill),
        str(int(term.from_end)),
        _element(term.offset, "0"),
        " & ".join(f"(bool)({part})" for part in keep),
        " + ".join(gain) or "-0.0f",  # which, unlike +0, the compiler can leave out
    )
    return f"X({', '.join(fields)})"


def _element(number: int | None, absent: str) -> str:
    return absent if number is None else f"AT({number})"


def _whole(number: int) -> int:
    return max(-_FAR, min(number, _FAR))


def _float(number: float) -> str:
    with np.errstate(over="ignore"):
        number = float(np.float32(number))
    return f"({number.hex()}f)" if math.isfinite(number) else f"({'-' * (number < 0)}INFINITY)"
