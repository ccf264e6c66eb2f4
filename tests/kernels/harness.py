"""Runs one op on the kernel, and measures it against the float64 reference."""

import functools
import os
from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import fusion_pass
from fusion_pass.formats.onnx.sessions import CUDA, require_cuda
from fusion_pass.kernels.library import loop_timings
from fusion_pass.op import reference
from fusion_pass.op.precision import BOUNDS, Bound
from fusion_pass.op.stored import encode

CUDA_PATHS = {"cuda": "best", "cuda-sm_80": "sm_80"}
BF16 = np.dtype(ml_dtypes.bfloat16)
OUTPUT_ROUNDING = {np.dtype(np.float32): 0, np.dtype(np.float16): 2**-11, BF16: 2**-8}


def op_model(attention):
    """The op alone, with no function body and no declared shapes. Also gives its feed."""
    feed = {name: np.array(x, order="C") for name, x in attention.inputs.items()}
    values = {name: ir.val(name, ir.DataType.from_numpy(x.dtype)) for name, x in feed.items()}
    names = attention.outputs
    node = ir.node(
        "SDPA", [*values.values()], encode(attention), domain="fusion_pass", num_outputs=len(names)
    )
    for name, output in zip(names, node.outputs, strict=True):
        output.name, output.type = (
            name,
            values.get(name.replace("present", "past"), values["query"]).type,
        )
    opsets = {"": 18, "fusion_pass": 2}
    graph = ir.Graph(values.values(), node.outputs, nodes=[node], opset_imports=opsets, name="op")
    return ir.to_proto(ir.Model(graph, ir_version=8)), feed


@functools.cache
def has_cuda():
    try:
        require_cuda()
    except fusion_pass.MissingRuntimeError:
        return False
    return True


def is_cuda(isa):
    return isa in CUDA_PATHS


_providers = ["CPUExecutionProvider"]


@contextmanager
def forced(isa="", threads=2, tf32=False, loop=""):
    """A GPU is planned for as if it had `threads` multiprocessors, so small calls fill it."""
    if is_cuda(isa):
        variables = {"CUDA_PATH": CUDA_PATHS[isa], "CUDA_MULTIPROCESSORS": threads}
        options = {"use_tf32": int(tf32), "arena_extend_strategy": "kSameAsRequested"}
        providers = [(CUDA, options)]
    else:
        variables, providers = {"ISA": isa, "THREADS": threads, "PRODUCTS": loop}, _providers
    environment = {f"FUSION_PASS_{name}": str(value) for name, value in variables.items()}
    with mock.patch.dict(os.environ, environment), mock.patch.dict(globals(), _providers=providers):
        yield


def loops_of(isa):
    """Those that can do the products."""
    if is_cuda(isa):
        return [""]
    with forced(isa):
        return [*loop_timings()]


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # an arena would hide stray accesses from the sanitizer
    if CUDA in _providers[0]:
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.register_custom_ops_library(fusion_pass.library_path())
    source = model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, _providers, enable_fallback=False)


class BoundOp:
    """The op on buffers of our own. Each output is full of NaN first, so that an element that is
    never written shows. With `shared`, a present is its past's buffer."""

    def __init__(self, attention, shapes, *, shared=False):
        model, feed = op_model(attention)
        self._session = open_session(model)
        device = "cuda" if CUDA in self._session.get_providers() else "cpu"
        self._binding, self._buffers, self._tensors = self._session.io_binding(), {}, dict(feed)
        for name, shape in zip(attention.outputs, shapes, strict=True):
            dtype = feed.get(name.replace("present", "past"), feed["query"]).dtype
            self._tensors[name] = np.full(shape, 99 if dtype == np.int8 else np.nan, dtype)
        for name, x in self._tensors.items():
            data = x.reshape(-1).view(np.uint8) if x.size else np.zeros(16, np.uint8)
            own = onnxruntime.OrtValue.ortvalue_from_numpy(data, device, 0)
            past = name.replace("present", "past")
            self._buffers[name] = self._buffers.get(past, own) if shared else own
            code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            bind = self._binding.bind_input if name in feed else self._binding.bind_output
            bind(name, device, 0, code, x.shape, self._buffers[name].data_ptr())

    def run(self):
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        return self

    def __getitem__(self, name):
        like = self._tensors[name]
        return self._buffers[name].numpy().view(like.dtype)[: like.size].reshape(like.shape).copy()


def run_poisoned(attention, shape):
    return BoundOp(attention, [shape]).run()["output"]


def tensor_core_bound(attention, tf32):
    """What CUDA adds to a mode's bound: docs/cuda.md has the same table."""
    dtype = attention.query.tensor.dtype
    if dtype != np.float32:
        return Bound(OUTPUT_ROUNDING[dtype], 0)
    return Bound(2**-10, 2**-10) if tf32 else Bound(0, 0)


def error_bound(attention, isa="", tf32=False):
    """The documented bound of the mode."""
    q, k, v = (
        np.abs(reference.logical(x)) for x in (attention.query, attention.key, attention.value)
    )
    k = np.repeat(k, q.shape[1] // k.shape[1], axis=1)
    scale = abs(attention.scale) * (
        1 if attention.scales is None else np.abs(attention.scales).max(initial=0)
    )
    if attention.precision == "int8":
        q, k = (np.broadcast_to(x.max(axis=3, keepdims=True), x.shape) for x in (q, k))
    amplitude = scale * (q @ k.swapaxes(2, 3)).max(initial=0)
    # Terms are added in fp32, so a row whose best score is large is that much coarser.
    with np.errstate(all="ignore"):
        best = np.abs(reference.scores(attention).max(axis=-1, initial=-np.inf))
    coarseness = 2**-23 * len(attention.terms) * best[best < 1e30].max(initial=0)
    bound = BOUNDS[attention.precision]
    if is_cuda(isa):
        more = tensor_core_bound(attention, tf32)
        bound = Bound(bound.weights + more.weights, bound.operands + more.operands)
    relative = bound.weights + 2 * (bound.operands * amplitude + coarseness)
    return (relative + OUTPUT_ROUNDING[attention.query.tensor.dtype]) * v.max(initial=0) + 1e-7


def assert_matches_reference(attention, isa="", threads=2, tf32=False, loop=""):
    want = reference.attend(attention)
    with forced(isa, threads, tf32, loop):
        got = run_poisoned(attention, want.shape).astype(np.float64)
    bound = error_bound(attention, isa, tf32)
    np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False)
    return got
