"""The target openvino-cpu: our CPU kernel as an op of the CPU plugin."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import fusion_pass
from fusion_pass import MissingRuntimeError, OptionError
from fusion_pass.formats.openvino.cpu import extension
from fusion_pass.formats.openvino.devices import exact_settings
from fusion_pass.formats.openvino.op import CPU_TARGET, MARK, fused_ops
from fusion_pass.formats.openvino.package import ov
from fusion_pass.op import reference
from fusion_pass.verify.samples import Trial
from models import exported, ov_nets
from models.encoder import Encoder
from models.generating import genai_decoder
from models.ov_decoder import decoder
from tests.formats.openvino.support import (
    UNCOMPILABLE,
    compiled,
    op_model,
    source_outputs,
    type_counts,
    with_floats,
)
from tests.kernels.cases import random_attention, random_indexed, random_packed, random_step
from tests.kernels.harness import error_bound
from tests.passes.support import FEEDS, notes, packed_sites
from tests.passes.test_packing import HEADS, RIGHT
from tests.support import accepted_feed, assert_close, normal, run

X = {"x": normal(2, 70, 32)}


def executed(model):
    """The types of the nodes that the plugin runs."""
    return [x.get_rt_info()["layerType"].astype(str) for x in model.get_runtime_model().get_ops()]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("make", [random_attention, random_indexed, random_packed, random_step])
@pytest.mark.parametrize("mark", [CPU_TARGET, "no kernel"])
@pytest.mark.sampled(48)
def test_every_feature_matches_the_reference_with_and_without_the_kernel(mark, make, seed):
    case = with_floats(make(seed), np.float32)
    model, arrays = op_model(case, dynamic=seed % 2 == 0)
    model.set_rt_info(mark, MARK)
    (plain, presents), own = reference.after_step(case), compiled(model)
    output, *got = own(arrays).to_tuple()
    slack = 0.05 if case.key_scales is not None else 0  # a tie may round either way
    bound = 2 * error_bound(with_floats(plain, np.float32)) + slack
    np.testing.assert_allclose(output, reference.attend(case), rtol=0, atol=bound, equal_nan=False)
    for ours, want in zip(got, presents, strict=True):
        np.testing.assert_allclose(ours, want, rtol=0, atol=1 if slack else 1e-5)
    assert mark != CPU_TARGET or "Reference" in executed(own)


@pytest.mark.parametrize("name", exported.names())
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.sampled(5)
def test_real_exports_are_fused_packed_and_checked(name, flag):
    source = exported.load(name)
    result = fusion_pass.fuse(ov_nets.converted(name), CPU_TARGET, unspecified_padding=flag)
    assert sum(site.fused for site in result.report.sites) >= 2 and "bug" not in notes(result)
    if name in UNCOMPILABLE:
        return
    feed = accepted_feed(source, Trial(3, 19, "none" if flag else "left"))
    got = compiled(result.model)(feed).to_tuple()
    assert_close(got, run(source, feed), 2e-2 if "fp16" in name else 1e-4)


@pytest.mark.parametrize("pooled", [False, True])
def test_packing_keeps_the_real_tokens_under_any_padding(tmp_path, pooled):
    e = Encoder()
    source = e.net.model(e.net.Gather(e.hidden, 0, axis=1) if pooled else e.hidden)
    assert packed_sites(fusion_pass.fuse(source, CPU_TARGET, verify=False)) == 2 * pooled
    result = fusion_pass.fuse(source, CPU_TARGET, unspecified_padding=not pooled)
    assert packed_sites(result) == 2
    result.save(tmp_path / "a.xml")
    own = compiled(tmp_path / "a.xml")
    for feed in FEEDS:
        (want,) = run(source, feed)
        want = want if pooled else want * feed["attention_mask"][..., None].astype("f4")
        assert_close([own(feed)[0]], [want], 2e-5)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("sizes", [("b", "n"), (3, 9)])
def test_each_head_packs_with_open_and_with_fixed_sizes(name, sizes):
    e = Encoder(sizes=sizes)
    source = e.net.model(HEADS[name][0](e))
    result = fusion_pass.fuse(source, CPU_TARGET, verify=False)
    assert packed_sites(result) == 2
    assert_close(compiled(result.model)(RIGHT).to_tuple(), run(source, RIGHT), 2e-5)


@pytest.mark.parametrize("mode", ["fast", "bf16", "int8"])
def test_a_mode_reaches_the_kernel(mode):
    result = fusion_pass.fuse(ov_nets.projected(), CPU_TARGET, mode)
    assert next(fused_ops(result.model)).attention.precision == mode
    (got,), (want,) = compiled(result.model)(X).to_tuple(), source_outputs(ov_nets.projected(), X)
    assert 2e-6 < np.abs(got - want).max() < 0.1


def test_the_three_projections_become_one_unless_another_node_reads_one():
    source = ov_nets.projected()
    assert type_counts(fusion_pass.fuse(source, CPU_TARGET).model)["MatMul"] == 1
    source.add_outputs(
        [next(x for x in source.get_ordered_ops() if x.get_type_name() == "MatMul").output(0)]
    )
    assert type_counts(fusion_pass.fuse(source, CPU_TARGET).model)["MatMul"] == 3


def test_joined_weights_stay_compressed(tmp_path):
    ov.save_model(ov_nets.projected(), source := tmp_path / "a.xml")
    fusion_pass.fuse(source, CPU_TARGET).save(fused := tmp_path / "b.xml")
    own = compiled(fused)
    layers = own.get_runtime_model().get_ops()
    (product,) = (x for x in layers if x.get_rt_info()["layerType"].astype(str) == "FullyConnected")
    assert product.get_input_element_type(1) == ov.Type.f16
    assert_close(own(X).to_tuple(), compiled(source, SNIPPETS_MODE="DISABLE")(X).to_tuple())


def test_a_users_own_core_runs_it_from_a_file_and_from_its_cache(tmp_path):
    fusion_pass.fuse(ov_nets.projected(), CPU_TARGET).save(path := tmp_path / "a.xml")
    want, settings = source_outputs(ov_nets.projected(), X), exact_settings("CPU")
    for is_cached in (False, True):
        fusion_pass.register_openvino(core := ov.Core())
        own = core.compile_model(path, "CPU", settings | {"CACHE_DIR": str(tmp_path / "cache")})
        assert own.get_property("LOADED_FROM_CACHE") == is_cached
        assert_close(own(X).to_tuple(), want)
    assert_close(compiled(core.read_model(path))(X).to_tuple(), want)
    with pytest.raises(OptionError, match=r"expected an openvino\.Core"):
        fusion_pass.register_openvino("CPU")


def test_requests_run_at_once_on_several_streams():
    model = fusion_pass.fuse(ov_nets.projected(), CPU_TARGET, verify=False).model
    queue, results = ov.AsyncInferQueue(compiled(model, NUM_STREAMS="2"), 4), {}
    queue.set_callback(
        lambda request, n: results.update({n: request.get_output_tensor().data.copy()})
    )
    for n in range(1, 41):
        queue.start_async({"x": X["x"][:, :n].copy()}, n)
    queue.wait_all()
    source = compiled(ov_nets.projected(), SNIPPETS_MODE="DISABLE")
    for n in range(1, 41):
        assert_close([results[n]], source({"x": X["x"][:, :n].copy()}).to_tuple())


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_site_over_a_stored_cache_has_the_stock_op(is_stock):
    result = fusion_pass.fuse(decoder("boolean", stock=is_stock), CPU_TARGET)
    counts, (site,) = type_counts(result.model), result.report.sites
    assert (counts["ScaledDotProductAttention"], counts["FusionPassSDPA"]) == (1, 0)
    assert "stored cache" in (site.reason or " ".join(site.notes))


def test_a_file_for_the_gpu_or_for_onnx_runtime_can_move_to_the_cpu_kernel():
    for_gpu = fusion_pass.fuse(ov_nets.projected(), "openvino-gpu", verify=False).model
    assert "Reference" not in executed(compiled(for_gpu))
    assert "Reference" in executed(compiled(fusion_pass.fuse(for_gpu, CPU_TARGET).model))
    source, _ = genai_decoder()
    own = compiled(fusion_pass.fuse(fusion_pass.fuse(source, verify=False).model, CPU_TARGET).model)
    feed = accepted_feed(source, Trial(1, 9, "none"))
    assert_close(own(feed).to_tuple(), run(source, feed), 1e-4)


def test_what_the_gpus_kernel_lacks_is_refused():
    model = fusion_pass.fuse(ov_nets.projected(), CPU_TARGET, verify=False).model
    with pytest.raises(fusion_pass.ModelError, match="openvino-gpu does not take its"):
        fusion_pass.fuse(model, "openvino-gpu")


def test_with_no_compiler_it_still_fuses_and_says_what_running_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_PASS_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "/nowhere/c++")
    result = fusion_pass.fuse(ov_nets.projected(), CPU_TARGET)
    assert "definition was checked, not the kernel" in notes(result)
    with pytest.raises(MissingRuntimeError, match=r"install g\+\+, or set CXX"):
        compiled(result.model)


def test_a_cached_extension_is_built_again_only_if_it_is_damaged(tmp_path, monkeypatch):
    whole, builds = extension.extension_path(), []
    monkeypatch.setenv("FUSION_PASS_CACHE", str(tmp_path))
    monkeypatch.setattr(extension, "_compile", lambda *x: builds.append(shutil.copy(whole, x[-1])))
    shutil.copy(whole, tmp_path)
    assert extension.extension_path() == tmp_path / whole.name and not builds
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:5000])
    assert extension.extension_path().read_bytes() == whole.read_bytes() and len(builds) == 1


def test_an_extension_for_another_release_is_refused(tmp_path):
    """The release is named in the built file, so a copy that names another stands for one."""
    built, major = extension.extension_path().read_bytes(), extension.release().encode()
    assert built.count(b"\0" + major + b"\0") == 1
    (tmp_path / "other.so").write_bytes(
        built.replace(b"\0" + major + b"\0", b"\0001" + major[1:] + b"\0")
    )
    script = "import sys; from fusion_pass.formats.openvino.package import ov\n"
    script += "ov.Core().add_extension(sys.argv[1])"
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "other.so"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "build it again with this release" in done.stderr
