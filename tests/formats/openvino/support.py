"""Runs OpenVINO models, and single ops against the float64 reference."""

from collections import Counter

import numpy as np

import fusion_pass
from fusion_pass.formats.openvino.devices import exact_settings
from fusion_pass.formats.openvino.op import FusionPassSDPA
from fusion_pass.formats.openvino.package import ov
from fusion_pass.formats.openvino.walk import all_nodes
from fusion_pass.op import reference
from tests.kernels.harness import error_bound
from tests.support import assert_close

TARGETS = {"openvino": "ScaledDotProductAttention", "openvino-gpu": "FusionPassSDPA"}
KERNEL = "CustomGPUPrimitive"
# The plugin rejects these unfused too, so only their sites are checked.
UNCOMPILABLE = ("deberta.torchscript.eager.tf4",)


def compiled(model, device="CPU", **config):
    return fusion_pass.compile_openvino(model, device, exact_settings(device) | config)


def source_outputs(model, feed):
    return compiled(model, SNIPPETS_MODE="DISABLE")(feed).to_tuple()


def type_counts(model):
    return Counter(node.get_type_name() for node in all_nodes(model))


def layer_counts(model):
    """Of a compiled model."""
    nodes = model.get_runtime_model().get_ops()
    return Counter(node.get_rt_info()["layerType"].value for node in nodes)


def assert_fuses(model, target, *feeds, sites=1, device="CPU", tolerance=2e-5, **options):
    result = fusion_pass.fuse(model, target, **options)
    assert [site.reason for site in result.report.sites] == [None] * sites, str(result.report)
    counts = type_counts(result.model)
    assert (counts[TARGETS[target]], counts["Softmax"]) == (sites, 0), counts
    fused = compiled(result.model, device)
    for feed in feeds:
        assert_close(fused(feed).to_tuple(), source_outputs(model, feed), tolerance)
    return result


def op_model(attention, *, dynamic=False):
    """The op alone, and its inputs. If `dynamic`, only its features are fixed."""
    parameters, arrays = [], []

    def parameter(array):
        shape = list(array.shape)
        if dynamic:
            fixed = int(len(arrays) < 3 or array is attention.cos or array is attention.sin)
            shape = [-1] * (len(shape) - fixed) + shape[len(shape) - fixed :]
        parameters.append(ov.opset13.parameter(shape, array.dtype))
        arrays.append(np.array(array, order="C"))
        return parameters[-1].output(0)

    return ov.Model(FusionPassSDPA.of(attention.map(parameter)).outputs(), parameters), arrays


def with_floats(attention, dtype):
    """With the operands in this type, and any other 16-bit tensor too."""
    operands = [id(x.tensor) for x in attention.matrices]
    return attention.map(
        lambda x: x.astype(dtype) if id(x) in operands or x.dtype.itemsize == 2 else x
    )


def with_halves(attention):
    """The plugin rounds every float input to float16, so the reference gets them rounded."""
    return attention.map(
        lambda x: x if x.dtype.kind in "bi" else np.maximum(x.astype(float), -65504).astype("f2")
    )


def assert_matches_reference(attention, device="GPU", *, dynamic=False, **config):
    model, arrays = op_model(attention, dynamic=dynamic)
    got = compiled(model, device, **config)(arrays)[0]
    want = reference.attend(attention)
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=error_bound(attention), equal_nan=False)
    return got
