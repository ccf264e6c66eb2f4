"""Each bundle's C++ program, built and run after the bundle has been moved."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.formats.openvino.package import ov
from fusion_pass.verify.samples import Trial
from models import exported, ov_nets
from tests.bundle.support import build, bundle, execute, outputs_for
from tests.support import accepted_feed, assert_close, normal, op_counts, run
from tools import check_ort_abi

NAME = "llama.torchscript.sdpa.past.tf4"
SOURCE = exported.load(NAME)
FEED = accepted_feed(SOURCE, Trial(2, 70, "left"))


def moved_bundle(model, folder, *options):
    bundle(model, folder / "first", *options)
    shutil.rmtree(model.parent)
    return (folder / "first").rename(folder / "moved here")


def assert_runs(program, folder, device, scratch, tolerance=1e-4):
    assert "python" not in subprocess.getoutput(f"readelf -d '{program}' | grep NEEDED").lower()
    done = execute(program, folder, device)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("differ from those expected") == len(SOURCE.graph.output)
    inputs = [FEED[value.name] for value in SOURCE.graph.input]
    assert_close(
        outputs_for(program, folder, device, inputs, scratch), run(SOURCE, FEED), tolerance
    )


@pytest.fixture
def package():
    root = Path(os.environ.get("ONNXRUNTIME_ROOT", "build/onnxruntime")).resolve()
    if not root.exists() and "ONNXRUNTIME_ROOT" not in os.environ:
        pytest.skip("`make onnxruntime` installs ONNX Runtime's C++ package")
    return root


def test_the_library_declares_the_c_abi_as_the_packages_header_does(package):
    (header,) = package.rglob("onnxruntime_c_api.h")
    assert check_ort_abi.check(header) > len(check_ort_abi.FIELDS)


def test_onnx_runtime_on_the_cpu(tmp_path, package):
    (model := tmp_path / "source" / "model.onnx").parent.mkdir()
    onnx.save(exported.load(NAME), model, save_as_external_data=True)
    folder = moved_bundle(model, tmp_path)
    assert (folder / "model.onnx.data").exists()
    assert op_counts(onnx.load(folder / "model.onnx"))["SDPA"] == 2
    program = build(folder, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={package}")
    assert_runs(program, folder, "CPU", tmp_path)

    # Were the library not used, the op's function body would give the same outputs.
    (folder / "libfusion_pass.so").write_bytes(b"")
    assert "libfusion_pass.so" in execute(program, folder).stderr

    onnx.save(SOURCE, tmp_path / "source.onnx")
    stock = tmp_path / "stock"
    assert "library" not in bundle(tmp_path / "source.onnx", stock, "--target=ort")
    assert execute(program, stock).returncode == 0
    np.save(stock / "sample/output0.npy", -np.load(stock / "sample/output0.npy"))
    assert execute(program, stock).returncode == 1
    (stock / "sample/input0.npy").write_text("1, 2, 3")
    done = execute(program, stock)
    assert done.returncode == 2 and "input0.npy: is not an .npy file" in done.stderr


def test_openvino_in_the_cpu_plugin(tmp_path):
    (model := tmp_path / "source" / "model.xml").parent.mkdir()
    fusion_pass.fuse(SOURCE, "openvino-cpu", verify=False).save(model)
    folder = moved_bundle(model, tmp_path)
    package = Path(ov.__file__).with_name("cmake")
    program = build(folder, tmp_path / "build", f"-DOpenVINO_DIR={package}")
    assert_runs(program, folder, "CPU", tmp_path, tolerance=3e-2)  # the default may be bfloat16
    assert "must be CPU" in execute(program, folder, "GPU").stderr


@pytest.mark.gpu
def test_openvino_in_the_gpu_plugin(tmp_path):
    (model := tmp_path / "source" / "model.xml").parent.mkdir()
    ov.save_model(ov_nets.converted(NAME), model, compress_to_fp16=False)
    ov.save_model(ov_nets.converted(NAME), tmp_path / "other.xml")
    folder = moved_bundle(model, tmp_path)
    assert (folder / "model.xml").read_text().count(
        'type="FusionPassSDPA_'
    ) == 4  # two for each site
    package = Path(ov.__file__).with_name("cmake")
    program = build(folder, tmp_path / "build", f"-DOpenVINO_DIR={package}")
    assert_runs(program, folder, "GPU", tmp_path)
    step = {x: normal(1, y.shape[1], 600, y.shape[3]) for x, y in FEED.items() if y.ndim == 4}
    step |= {"input_ids": np.array([[3]]), "attention_mask": np.ones((1, 601), np.int64)}
    inputs = [step[value.name] for value in SOURCE.graph.input]  # whose keys are split
    assert_close(outputs_for(program, folder, "GPU", inputs, tmp_path), run(SOURCE, step), 1e-4)
    assert "must be a GPU" in execute(program, folder, "CPU").stderr

    assert "opencl" not in bundle(tmp_path / "other.xml", tmp_path / "stock", "--target=openvino")
    assert execute(program, tmp_path / "stock").returncode == 0
