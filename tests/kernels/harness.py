"""Runs one op on the kernel, and measures it against the float64 reference."""

import os
from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import fusion_pass
from fusion_pass import reference
from fusion_pass.lower.native_op import attributes, input_names
from fusion_pass.precision import BOUNDS

BF16 = np.dtype(ml_dtypes.bfloat16)
OUTPUT_ROUNDING = {np.dtype(np.float32): 0, np.dtype(np.float16): 2**-11, BF16: 2**-8}


def op_model(attention):
    """The op alone, with no function body and no declared shapes. Also gives its feed."""
    names = input_names(len(attention.terms))
    feed = {
        n: np.array(x, order="C")
        for n, x in zip(names, attention.tensors, strict=True)
        if x is not None
    }
    values = {name: ir.val(name, ir.DataType.from_numpy(x.dtype)) for name, x in feed.items()}
    stored = attributes(attention, feed["query"].dtype)
    node = ir.node("SDPA", [values.get(name) for name in names], stored, domain="fusion_pass")
    node.outputs[0].name, node.outputs[0].type = "output", values["query"].type
    opsets = {"": 18, "fusion_pass": 1}
    graph = ir.Graph(values.values(), node.outputs, nodes=[node], opset_imports=opsets, name="op")
    return ir.to_proto(ir.Model(graph, ir_version=8)), feed


@contextmanager
def forced(isa="", threads=2):
    with mock.patch.dict(os.environ, FUSION_PASS_ISA=isa, FUSION_PASS_THREADS=str(threads)):
        yield


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # an arena would hide stray accesses from the sanitizer
    options.register_custom_ops_library(fusion_pass.library_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def run_poisoned(attention, shape):
    """The output buffer is full of NaN first, so an element that is never written shows."""
    model, feed = op_model(attention)
    session = open_session(model)
    binding, output = session.io_binding(), np.full(shape, np.nan, feed["query"].dtype)

    def describe(x):
        return "cpu", 0, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape, x.ctypes.data

    for name, array in feed.items():
        binding.bind_input(name, *describe(array))
    binding.bind_output("output", *describe(output))
    session.run_with_iobinding(binding)
    return output


def error_bound(attention):
    """The documented bound of the mode."""
    q, k, v = (
        np.abs(reference.logical(x)) for x in (attention.query, attention.key, attention.value)
    )
    k = np.repeat(k, q.shape[1] // k.shape[1], axis=1)
    scale = abs(attention.scale) * (
        1 if attention.scales is None else np.abs(attention.scales).max(initial=0)
    )
    amplitude = scale * (q @ k.swapaxes(2, 3)).max(initial=0)
    # Terms are added in fp32, so a row whose best score is large is that much coarser.
    with np.errstate(all="ignore"):
        best = np.abs(reference.scores(attention).max(axis=-1, initial=-np.inf))
    coarseness = 2**-23 * len(attention.terms) * best[best < 1e30].max(initial=0)
    bound = BOUNDS[attention.precision]
    relative = bound.weights + 2 * (bound.operands * amplitude + coarseness)
    return (relative + OUTPUT_ROUNDING[attention.query.tensor.dtype]) * v.max(initial=0) + 1e-7


def assert_matches_reference(attention, isa="", threads=2):
    want = reference.attend(attention)
    with forced(isa, threads):
        got = run_poisoned(attention, want.shape).astype(np.float64)
    np.testing.assert_allclose(got, want, rtol=0, atol=error_bound(attention), equal_nan=False)
    return got
