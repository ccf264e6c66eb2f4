"""Compiles the CUDA kernel for GPUs that are not at hand.

The structures mirror kernels/problem.h and kernels/cuda/plan.h. The library itself decides which
variants a call needs, so those that are compiled ahead are the ones that it will look for.
"""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any, get_args

import numpy as np

from fusion_pass.graph.view import FLOAT32, HALVES, Array
from fusion_pass.kernels.cuda.driver import call
from fusion_pass.op.attention import MAX_INDEXED, MAX_TERMS, Attention, Precision
from fusion_pass.op.features import TERMS, require

# For each compute capability, the KB of shared memory that one block may have.
SHARED_MEMORY = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}

_TYPES = (FLOAT32, *HALVES, *map(np.dtype, (np.bool_, np.int64, np.int8, np.int32)))
_UNBOUNDED = 2**60  # a band's open side
_ALIGNED = 256  # an address that is never read


def record(*groups: tuple[str, Any]) -> Any:
    """A C struct. Each group is the names of some fields, and their type."""
    fields = [(name, kind) for names, kind in groups for name in names.split()]
    return type("Record", (ctypes.Structure,), {"_fields_": fields})


_int, _index, _float, _bool = ctypes.c_int, ctypes.c_int64, ctypes.c_float, ctypes.c_bool
_View = record(("data", ctypes.c_void_p), ("type", _int), ("batch head row column", _index))
_Term = record(
    ("bias mask slopes offset", _View),
    ("left right shift", _index),
    *(("absolute", _bool), ("action", _int), ("fill", _float), ("indexing", _int)),
)
_Indexing = record(
    ("labels least most table row_index key_index", _View), ("elements", _index), ("regions", _bool)
)
_Problem = record(
    ("batch kv_heads group queries keys head_size value_size", _index),
    ("query key value output scales sinks lengths", _View),
    *(("scale softcap", _float), ("nan_guard", _bool), ("precision term_count", _int)),
    ("terms", _Term * MAX_TERMS),
    ("indexings", _Indexing * MAX_INDEXED),
)
Limits = record(
    ("capability multiprocessors shared_per_block shared_per_multiprocessor l2_bytes wgmma", _int)
)


def variants(attention: Attention[Array], capability: int) -> list[bytes]:
    """Those that a call like this may need, whatever its batch and whether TF32 is allowed.

    Q, K and V are [batch, heads, sequence, features]. Only the tensors' shapes and types count.
    It has no step but its lengths, and a cache or slots are where kernels/cuda/call.cpp puts them.
    """
    require(attention, TERMS | {"lengths", "int8", "int32"}, "the CUDA kernel")
    shared = SHARED_MEMORY[capability] << 10
    limits = Limits(capability, 1, shared, shared + 1024, 1, capability == 90)
    problem, found = _problem(attention), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)  # type: ignore[untyped-decorator]
    def receive(address: int, size: int) -> None:
        found.append(ctypes.string_at(address, size))

    arguments = ctypes.byref(problem), ctypes.sizeof(problem), ctypes.byref(limits), receive
    call("FusionPassCudaVariants", *arguments)
    return found


def compile_into(folder: Path, variant: bytes, capability: int) -> None:
    """Other threads run meanwhile."""
    call("FusionPassCompileCudaInto", os.fsencode(folder), variant, capability)


def _problem(attention: Attention[Array]) -> Any:
    query, key, value = (x.tensor for x in attention.matrices)
    terms = [
        _Term(
            *map(_view, (term.bias, term.mask, term.slopes, term.offset)),
            *(_UNBOUNDED if bound is None else bound for bound in (term.left, term.right)),
            *(0, term.absolute, term.action, term.fill),
            sum(x.is_indexed for x in attention.terms[:place]) if term.is_indexed else -1,
        )
        for place, term in enumerate(attention.terms)
    ]
    indexings = [
        _Indexing(
            *map(_view, (x.labels, x.least, x.most, x.table, x.row_index, x.key_index)),
            1,
            x.regions,
        )
        for x in attention.terms
        if x.is_indexed
    ]
    return _Problem(
        *(1, key.shape[1], query.shape[1] // key.shape[1], query.shape[2], key.shape[2]),
        *(query.shape[3], value.shape[3]),
        *map(_view, (query, key, value, query, attention.scales, attention.sinks)),
        _view(attention.lengths),
        *(attention.scale, attention.softcap, attention.nan_guard),
        *(get_args(Precision).index(attention.precision), len(terms)),
        (_Term * MAX_TERMS)(*terms),
        (_Indexing * MAX_INDEXED)(*indexings),
    )


def _view(x: Array | None) -> Any:
    if x is None:
        return _View()
    return _View(_ALIGNED, _TYPES.index(x.dtype), *(size != 1 for size in x.shape))
