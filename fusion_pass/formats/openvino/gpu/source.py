"""Writes the kernel's source for one op: macros for its features, and then the files themselves.

Only numbers go into the macros, never a name from the model.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from importlib.resources import files

import numpy as np

from fusion_pass.formats.openvino.gpu.tiles import Limits, Tiles
from fusion_pass.op.attention import Action, Attention, Layout, Term
from fusion_pass.op.features import TERMS

ACCEPTS = TERMS
ENTRY = "attention"
SIZES = 3  # the input that holds the true sizes
SHARE_EXTRA = 2  # columns of a share after its output, as shares.cl has them
_ACTIONS = {
    Action.ADD: "ADDED",
    Action.REPLACE: "REPLACED",
    Action.FLOOR: "FLOORED",
    Action.ZERO: "ZEROED",
}
_FAR = 2**31 - 1


class Role(Enum):
    """Which launch a kernel is, where decoding may split the keys between work-groups."""

    ALONE = auto()
    FIRST = auto()  # writes the shares
    SECOND = auto()  # has them as its last input


def kernel_source(
    attention: Attention[int],
    tiles: Tiles,
    limits: Limits,
    role: Role = Role.ALONE,
    *,
    views: bool = False,
) -> str:
    """The attention's tensors are the numbers of the kernel's inputs."""
    macros = _launch_macros(attention, role) | _feature_macros(attention)
    macros |= _tile_macros(tiles, limits) | {"VIEWS": int(views)}
    header = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    folder = files("fusion_pass") / "kernels" / "opencl"
    steps = "sub_groups" if tiles.sub_groups else "portable"
    names = f"tensors softmax skipping workspace {steps} prefill shares decode attention"
    return header + "".join((folder / f"{name}.cl").read_text("utf-8") for name in names.split())


def input_count(attention: Attention[int], role: Role) -> int:
    return 1 + len(attention.inputs) + (role is Role.SECOND)


def work_size(attention: Attention[int], tiles: Tiles, role: Role) -> str:
    """The number of items, in the GPU plugin's arithmetic on the output's axes."""
    if role is Role.FIRST:
        return f"((X+{tiles.columns - 1}-{SHARE_EXTRA})/{tiles.columns})*B*F*Y*{tiles.items}"
    size = dict(zip(attention.output.order, "BFYX", strict=True))
    rows = f"(({size['s']}+{tiles.queries - 1})/{tiles.queries})"
    parts = f"((X+{tiles.columns - 1})/{tiles.columns})"
    return f"{rows}*{parts}*{size['b']}*{size['h']}*{tiles.items}"


def _launch_macros(attention: Attention[int], role: Role) -> dict[str, object]:
    inputs, is_second = range(input_count(attention, role)), role is Role.SECOND
    layouts = dict(zip(("QUERY", "KEY", "VALUE", "OUTPUT"), attention.layouts, strict=True))
    layouts |= {"OUTPUT": Layout()} if role is Role.FIRST else {}
    return {
        "EACH_INPUT(X)": " ".join(f"X({n})" for n in inputs),
        **{
            f"{name}_{axis.upper()}": layout.order.index(axis)
            for name, layout in layouts.items()
            for axis in "bhs"
        },
        "WRITES_SHARES": int(role is Role.FIRST),
        "SHARES": f"task->input{inputs[-1]}" if is_second else "(__global const float *)0",
        "GIVEN_SHARES": f"DIM(INPUT{inputs[-1]}, 2)" if is_second else 0,
    }


def _feature_macros(attention: Attention[int]) -> dict[str, object]:
    later = [term for term in attention.terms if term.action is Action.ZERO]
    earlier = [term for term in attention.terms if term.action is not Action.ZERO]
    return {
        "EACH_TERM(X)": " ".join(map(_term, earlier)),
        "EACH_LATER_MASK(X)": " ".join(map(_term, later)),
        "HAS_TERMS": int(bool(earlier)),
        "SCALE": _float(attention.scale),
        "SCALES": _element(attention.scales, "1.0f"),
        "SOFTCAP": _float(attention.softcap),
        "SINKS": _element(attention.sinks, _float(-math.inf)),
        "NAN_GUARD": int(attention.nan_guard),
        "FAST_EXPONENTIAL": int(attention.precision != "fp32"),
    }


def _tile_macros(tiles: Tiles, limits: Limits) -> dict[str, object]:
    return {
        "SUB_GROUPS": int(tiles.sub_groups),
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
    in_band = [
        "true" if term.left is None else f"distance >= {_whole(-term.left)}",
        "true" if term.right is None else f"distance <= {_whole(term.right)}",
    ]
    keep = [_element(term.mask, "true"), *([] if term.regions else in_band)]
    if term.least is not None:
        keep.append(f"AT({term.least}) <= AT({term.labels})")
    if term.most is not None:
        keep.append(f"AT({term.labels}) <= AT({term.most})")
    gain = [] if term.bias is None else [f"AT({term.bias})"]
    if term.table is not None:
        region = "!({}) ? 0 : ({}) ? 1 : 2".format(*in_band) if term.regions else "0"
        index = f"AT({term.row_index}) + {_element(term.key_index, 'j')}"
        (keep if term.gains is None else gain).append(f"LOOKED_UP({term.table}, {region}, {index})")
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
