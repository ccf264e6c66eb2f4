"""What a bundle holds, and what writing one may replace."""

import hashlib
import subprocess

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.bundle.cuda import _calls, capabilities
from fusion_pass.formats.onnx.convert import to_ir
from fusion_pass.formats.onnx.view import read_view
from fusion_pass.kernels.cuda.offline import variants
from models import exported
from models.net import Net
from tests.bundle.support import bundle
from tests.kernels.cuda import offline
from tests.support import command, plain_attention, qkv, qkv_feed, run


@pytest.fixture
def model(tmp_path):
    onnx.save(plain_attention(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_manifest_has_versions_and_every_files_checksum(model, tmp_path):
    manifest = bundle(model, out := tmp_path / "a" / "b")
    assert (manifest["format"], manifest["op_version"], manifest["target"]) == (1, 2, "native")
    assert manifest["runtime"]["made_with"] and manifest["fusion_pass"]
    assert manifest["inputs"] == ["q", "k", "v"] and len(manifest["outputs"]) == 1
    sums = {
        path.relative_to(out).as_posix(): hashlib.sha256(data).hexdigest()
        for path, data in contents(out).items()
        if path.name not in ("manifest.json", "SHA256SUMS")
    }
    assert manifest["sha256"] == sums and "libfusion_pass.so" in sums
    assert (
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=out).returncode == 0
    )


def test_a_fused_model_is_bundled_as_it_is_with_the_given_inputs(tmp_path):
    fusion_pass.fuse(plain_attention(), softmax_precision="fast").save(tmp_path / "fused.onnx")
    np.savez(tmp_path / "x.npz", **qkv_feed())
    bundle(tmp_path / "fused.onnx", out := tmp_path / "out", "--inputs", tmp_path / "x.npz")
    assert onnx.load(out / "model.onnx") == onnx.load(tmp_path / "fused.onnx")
    np.testing.assert_array_equal(np.load(out / "sample/input1.npy"), qkv_feed()["k"])
    want = run(out / "model.onnx", qkv_feed())[0]
    np.testing.assert_allclose(np.load(out / "sample/output0.npy"), want, atol=1e-6)


def test_the_manifest_names_the_release_that_a_soft_cap_needs(tmp_path):
    net = Net(23)
    onnx.save(net.model(net.Attention(*qkv(net), softcap=2.0, is_causal=1)), tmp_path / "m.onnx")
    manifest = bundle(tmp_path / "m.onnx", tmp_path / "out", "--target=onnx")
    assert manifest["runtime"]["oldest"] == "1.27"


def test_an_older_bundle_is_replaced_whole(model, tmp_path):
    bundle(model, out := tmp_path / "out")
    bundle(model, out, "--target", "ort")
    assert not (out / "libfusion_pass.so").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("run.cpp", "has been edited"), ("notes.txt", "no part"), ("sample/mine.npy", "no part")],
)
def test_a_users_work_in_the_folder_is_never_replaced(model, tmp_path, name, cause):
    bundle(model, out := tmp_path / "out")
    (out / name).write_text("mine")
    before, result = contents(tmp_path), command("bundle", model, "-o", out)
    assert result.exit_code == 2 and f'"{name}" in it' in result.output and cause in result.output
    assert contents(tmp_path) == before


def test_a_failure_leaves_the_older_bundle_and_nothing_else(model, tmp_path):
    bundle(model, out := tmp_path / "out")
    before = contents(tmp_path)
    for arguments in (
        [tmp_path / "missing.onnx", "-o", out],
        [model, "-o", model],
        [model, "-o", out, "--report", out / "model.onnx"],
        [model, "-o", tmp_path],
        [model, "-o", out, "--cuda-arch", "sm_75"],
        [model, "-o", out, "--cuda-arch", "sm_90", "--target", "ort"],
    ):
        assert command("bundle", *arguments).exit_code == 2
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 2
    assert not list(out.glob(".*"))


def test_a_model_that_cannot_run_here_is_bundled_without_a_sample(tmp_path):
    net = Net()
    onnx.save(net.model(net.Mystery(net.attention(*qkv(net)), domain="x")), tmp_path / "m.onnx")
    result = command("bundle", tmp_path / "m.onnx", "-o", tmp_path / "out")
    assert result.exit_code == 0 and "no sample inputs" in result.output


def test_architectures_may_be_named_in_several_ways():
    assert capabilities(["sm_90a, 8.0", "SM120", "80"]) == [80, 90, 120]


def test_cuda_variants_are_compiled_into_the_bundle(tmp_path):
    net = Net(dtype=np.float16)
    onnx.save(net.model(net.attention(*qkv(net))), tmp_path / "m.onnx")
    manifest = bundle(tmp_path / "m.onnx", tmp_path / "out", "--cuda-arch", "sm_80")
    files = list((tmp_path / "out/cuda-kernels").iterdir())
    assert manifest["cuda"]["variants"] == len(files) == 2  # for decoding, and for longer queries
    assert all(b"\x7fELF" in path.read_bytes() for path in files)


def planned(model, capability):
    fused = fusion_pass.fuse(model, verify=False).model
    ops = [x for x in read_view(to_ir(fused, "")).all_nodes() if x.op == "fusion_pass.SDPA"]
    assert ops
    return {x for op in ops for call in _calls(op) for x in variants(call, capability)}


@pytest.mark.parametrize("gpu", offline.GPUS)
def test_those_variants_cover_whatever_the_lengths_make_the_library_plan(gpu):
    net, limits = Net(dtype=np.float16), offline.GPUS[gpu]
    q, k, v = qkv(net, heads=8, kv_heads=2, size=64)
    bias = net.input("bias", ["batch", 1, 1, "keys"])
    k, v = (net.repeat_heads(x, 2, 4) for x in (k, v))
    found = planned(
        net.model(net.attention(q, k, v, lambda s: net.Add(s, bias))), limits.capability
    )
    needed = set()
    for batch, queries, keys in np.random.default_rng(0).integers(1, [40, 900, 900], (300, 3)):
        for rows in (1, queries):
            spread = offline.DENSE if 4 * rows <= 32 else offline.PER_KEY
            features = offline.features(64, {"bias": spread, "bias_type": offline.F16})
            tiling = offline.plan(features, offline.Sizes(batch, 2, 4, rows, keys), limits).tiling
            needed.add(bytes(features) + bytes(tiling))
    assert needed == found


@pytest.mark.parametrize("name", exported.names()[::3])
def test_a_real_export_needs_few_variants(name):
    assert 1 <= len(planned(exported.load(name), 90)) <= 16


@pytest.mark.parametrize(
    "name", ["modernbert.torchscript.eager.tf4", "mistral.dynamo.sdpa.past.tf5"]
)
def test_a_key_mask_whose_length_is_checked_is_not_taken_for_a_dense_one(name):
    fused = fusion_pass.fuse(exported.load(name), verify=False).model
    ops = [x for x in read_view(to_ir(fused, "")).all_nodes() if x.op == "fusion_pass.SDPA"]
    masks = [call.terms[-1].mask for op in ops for call in _calls(op)]
    assert {mask.shape[2] for mask in masks if mask is not None} == {1}
