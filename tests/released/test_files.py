"""What release 0.1.0 wrote keeps opening, and gives the outputs of the models that it came from.

The files in `files/` were written by that release, and must never be written again. NAME.npz holds
the inputs of each NAME.TARGET file, and its unfused source's outputs. The bundle lacks the library
and the C++ program.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import fusion_pass
from tests.formats.openvino.support import compiled
from tests.support import assert_close, command, run

FILES = Path(__file__).with_name("files")
ONNX = sorted(path.name for path in FILES.glob("*.onnx"))
IR = sorted(path.name for path in FILES.glob("*.xml"))
NATIVE = [name for name in ONNX if ".native." in name]
OUR_OP = [name for name in NATIVE + IR if ".openvino." not in name and "halves" not in name]


def assert_gives_its_outputs(name, compute):
    if name == "decoder.onnx.onnx" and onnxruntime.__version__ == "1.23.0":
        pytest.skip("this release's own Attention pairs grouped heads wrongly; see docs/targets.md")
    with np.load(FILES / f"{name.partition('.')[0]}.npz") as arrays:
        feed = {key.removeprefix("input/"): arrays[key] for key in arrays if "input/" in key}
        want = [arrays[key] for key in sorted(arrays) if "output/" in key]
    assert_close(compute(feed), want, 2e-2 if "halves" in name else 2e-5)


def test_there_are_files_of_every_target():
    targets = {name.split(".")[1] for name in ONNX + IR}
    assert targets == {"native", "onnx", "ort", "openvino", "openvino-gpu"}


@pytest.mark.parametrize("name", ONNX)
def test_onnx_files_run_with_and_without_the_library(name):
    session = fusion_pass.ort_session(FILES / name)
    assert_gives_its_outputs(name, lambda feed: session.run(None, feed))
    assert_gives_its_outputs(name, lambda x: run(FILES / name, x, library=False, optimize=True))


@pytest.mark.parametrize("name", NATIVE + IR)
def test_files_run_in_openvino(name):
    assert_gives_its_outputs(name, lambda feed: compiled(FILES / name)(feed).to_tuple())


@pytest.mark.gpu
@pytest.mark.parametrize("name", OUR_OP)
@pytest.mark.sampled(3)
def test_our_op_runs_on_the_opencl_kernel(name):
    assert_gives_its_outputs(name, lambda feed: compiled(FILES / name, "GPU")(feed).to_tuple())


@pytest.mark.parametrize("name", ONNX + IR)
def test_files_survive_being_fused_again(tmp_path, name):
    result = fusion_pass.fuse(FILES / name, name.split(".")[1])
    result.save(path := tmp_path / name)
    assert result.report.fused == 0
    if name in IR:
        assert_gives_its_outputs(name, lambda feed: compiled(path)(feed).to_tuple())
    else:
        assert_gives_its_outputs(name, lambda feed: run(path, feed))


def test_a_bundles_model_gives_its_sample_on_todays_library():
    bundle = FILES / "bundle"
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    feed = {x: np.load(bundle / f"sample/input{n}.npy") for n, x in enumerate(manifest["inputs"])}
    assert_close(run(bundle / manifest["model"], feed), [np.load(bundle / "sample/output0.npy")])


@pytest.mark.parametrize(
    ("model", "manifest"),
    [
        ("decoder.native.onnx", "bundle/manifest.json"),
        ("decoder.openvino-gpu.xml", "openvino-gpu.manifest.json"),
    ],
)
def test_a_new_bundle_replaces_an_old_one_and_keeps_the_manifests_keys(tmp_path, model, manifest):
    folder = shutil.copytree(FILES / "bundle", tmp_path / "bundle")
    assert command("bundle", FILES / model, "-o", folder).exit_code == 0
    old, new = (json.loads(x.read_bytes()) for x in (FILES / manifest, folder / "manifest.json"))
    for key in ("format", "target", "model", "inputs", "outputs"):
        assert new[key] == old[key]
    for key in old.keys() - {"sha256"}:
        assert type(new[key]) is type(old[key])
        assert not isinstance(old[key], dict) or old[key].keys() <= new[key].keys()
