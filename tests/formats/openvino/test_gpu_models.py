"""Whole models in the GPU plugin, and what `compile_openvino` does for them."""

import os

import numpy as np
import pytest

import fusion_pass
from fusion_pass.formats.openvino.op import fused_ops
from fusion_pass.formats.openvino.package import ov
from fusion_pass.verify import auto
from models import exported, ov_nets
from tests.formats.openvino.support import (
    KERNEL,
    assert_fuses,
    compiled,
    layer_counts,
    source_outputs,
)
from tests.support import assert_close, normal, plain_attention, qkv_feed

pytestmark = pytest.mark.gpu


def left_padded(length=11):
    mask = (np.arange(length) >= np.array([[0], [4]])).astype(np.int64)
    return {"input_ids": np.arange(2 * length).reshape(2, -1) % 17, "attention_mask": mask}


def test_an_export_whose_mask_has_a_boolean_gather_runs_once_it_is_fused():
    model = exported.load("llama.dynamo.sdpa.tf5")
    assert any(node.op_type == "GatherND" for node in model.graph.node)
    result = assert_fuses(model, "openvino-gpu", left_padded(), sites=2, device="GPU")
    layers = layer_counts(compiled(result.model, "GPU"))
    assert (layers[KERNEL], layers["Pad"]) == (2, 0)


@pytest.mark.gpu_f16
@pytest.mark.parametrize("name", ["llama.dynamo.sdpa.fp16.tf5", "llama.dynamo.sdpa.tf5"])
@pytest.mark.sampled(1)
def test_a_model_runs_in_float16(name):
    model, feed = exported.load(name), left_padded()
    fused = fusion_pass.fuse(model, "openvino-gpu", verify=False).model
    got = fusion_pass.compile_openvino(fused, "GPU", {"INFERENCE_PRECISION_HINT": "f16"})(feed)[0]
    real = feed["attention_mask"] == 1
    assert np.isfinite(got).all()
    assert_close([got[real]], [source_outputs(model, feed)[0][real]], 2e-2)


def test_the_native_targets_output_runs_on_the_kernel_too():
    model, feed = ov_nets.plain(), qkv_feed()
    run = compiled(fusion_pass.fuse(plain_attention()).model, "GPU")
    assert layer_counts(run)[KERNEL] == 2  # one query may meet many keys
    assert_close(run(feed).to_tuple(), source_outputs(model, feed))


def test_decoding_200_tokens_builds_the_kernel_at_most_8_times_for_each_node(tmp_path, monkeypatch):
    if "OPENCL_LAYERS" not in os.environ:
        pytest.skip("builds are counted by the OpenCL layer that `make opencl` installs")
    monkeypatch.setenv("FUSION_PASS_BUILD_LOG", str(log := tmp_path / "builds"))
    model = ov_nets.stateful("llama.torchscript.sdpa.past.tf4")
    fused = fusion_pass.fuse(model, "openvino-gpu").model
    requests = [compiled(*pair).create_infer_request() for pair in ((fused, "GPU"), (model, "CPU"))]
    seen = 0
    for count in [5] + [1] * 200:
        positions = np.arange(seen, seen := seen + count)[None]
        feed = {
            "input_ids": positions % 17,
            "attention_mask": (np.arange(seen) > 0).astype(np.int64)[None],
            "position_ids": positions,
            "beam_idx": np.zeros(1, np.int32),
        }
        feed = {port.any_name: feed[port.any_name] for port in model.inputs}
        got, want = (request.infer(feed).to_tuple() for request in requests)
        assert_close(got, want, 1e-4)
    nodes, builds = len(list(fused_ops(fused))), log.read_text().splitlines()
    assert set(builds) == {"void attention("}  # and none of the plugin's copy for a Reshape
    assert nodes <= len(builds) <= 8 * nodes


def test_attention_in_both_branches_of_an_if_runs_on_the_kernel():
    feeds = [qkv_feed() | {"flag": np.array(flag)} for flag in (True, False)]
    assert_fuses(ov_nets.branching(), "openvino-gpu", *feeds, sites=2, device="GPU")


@pytest.mark.parametrize("nested", [False, True])
def test_the_model_cache_is_turned_off_with_a_warning(tmp_path, nested):
    fused, feed = fusion_pass.fuse(ov_nets.plain(), "openvino-gpu").model, qkv_feed()
    cache = {ov.properties.cache_dir: str(tmp_path)}
    config = {"DEVICE_PROPERTIES": {"GPU": {"CACHE_DIR": str(tmp_path)}}} if nested else cache
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="CACHE_DIR is ignored"):
            run = fusion_pass.compile_openvino(
                fused, "GPU", config | {"INFERENCE_PRECISION_HINT": "f32"}
            )
        assert_close(run(feed).to_tuple(), source_outputs(ov_nets.plain(), feed))
    assert not list(tmp_path.iterdir())


def test_a_name_from_the_model_never_reaches_the_kernels_source():
    model = ov_nets.plain()
    for index, node in enumerate(model.get_ops()):
        node.set_friendly_name(f'{index}"/><&\n#error from a name')
    result = assert_fuses(model, "openvino-gpu", qkv_feed(), device="GPU")
    next(fused_ops(result.model)).set_friendly_name("\n#error from a name")
    assert np.isfinite(compiled(result.model, "GPU")(qkv_feed())[0]).all()


def test_the_callers_own_custom_layers_are_kept(tmp_path):
    class Doubled(ov.Op):
        def __init__(self, inputs):
            super().__init__(self, inputs)

        def validate_and_infer_types(self):
            self.set_output_type(0, ov.Type.f32, self.get_input_partial_shape(0))

    (tmp_path / "own.cl").write_text(
        "__kernel void twice(__global const float *x, __global float *y)"
        "{ y[get_global_id(0)] = 2 * x[get_global_id(0)]; }"
    )
    (config := tmp_path / "own.xml").write_text(
        '<?xml version="1.0"?><CustomLayer name="Doubled" type="SimpleGPU" version="1">'
        '<Kernel entry="twice"><Source filename="own.cl"/></Kernel><Buffers>'
        '<Tensor arg-index="0" type="input" port-index="0"/>'
        '<Tensor arg-index="1" type="output" port-index="0"/></Buffers>'
        '<WorkSizes global="B*F*Y*X"/></CustomLayer>'
    )
    fused, feed = fusion_pass.fuse(ov_nets.plain(), "openvino-gpu").model, qkv_feed()
    model = ov.Model([Doubled([fused.get_result().input_value(0)])], fused.get_parameters())
    got = compiled(model, "GPU", CONFIG_FILE=str(config))(feed)[0]
    assert_close([got / 2], source_outputs(ov_nets.plain(), feed))


def test_verification_and_auto_can_use_the_kernel(monkeypatch):
    monkeypatch.setattr(auto, "timed", lambda runs: {mode: 1 + (mode == "fp32") for mode in runs})
    feed = {"x": normal(2, 9, 32)}
    result = fusion_pass.fuse(ov_nets.projected(), "openvino-gpu", "auto", feed, device="GPU")
    (site,) = result.report.sites
    assert (site.precision, site.checked_on, site.gain) == ("fast", "captured", 2)
    assert result.report.notes == [
        "auto's choice makes attention 2.00× as fast as in fp32, as measured here"
    ]
    assert next(fused_ops(result.model)).attention.precision == "fast"
