"""Reading and writing IR, and the commands on it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass import ModelError, SaveError
from fusion_pass.formats.openvino.package import ov
from fusion_pass.formats.openvino.verify.runner import Runner
from models import exported, ov_nets
from tests.cli.test_commands import command
from tests.formats.openvino.support import TARGETS, compiled, source_outputs
from tests.support import assert_close, normal

FEED = {"x": normal(2, 9, 32)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ov.save_model(ov_nets.projected(), "model.xml")
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("output", ["out/fused.xml", "model.xml"])
def test_a_saved_model_opens_whole_even_in_its_sources_place(target, output):
    want = source_outputs("model.xml", FEED)
    done = command("fuse", "model.xml", "-o", output, "--target", target)
    assert done.exit_code == 0 and "Fused 1 of 1 sites." in done.stdout
    assert TARGETS[target] in Path(output).read_text()
    assert_close(compiled(output)(FEED).to_tuple(), want)


def test_the_stock_target_needs_nothing_of_ours():
    fusion_pass.fuse("model.xml").save("fused.xml")
    run = ov.Core().compile_model("fused.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_close(run(FEED).to_tuple(), source_outputs("model.xml", FEED))


def test_names_and_metadata_are_kept():
    model = ov_nets.projected()
    model.output(0).set_names({"hidden", "7"})
    model.input(0).add_names({"tokens"})
    model.set_rt_info("someone's", ["about", "owner"])
    fusion_pass.fuse(model, inputs={"x": FEED["x"]}).save("fused.xml")
    fused = ov.Core().read_model("fused.xml")
    assert (fused.input(0).names, fused.output(0).names) == ({"x", "tokens"}, {"hidden", "7"})
    assert fused.get_rt_info(["about", "owner"]).astype(str) == "someone's"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("model.bin").unlink(), 'its weights file "model.bin" is missing'),
        (lambda: Path("model.bin").write_bytes(b"abc"), '"model.bin" is truncated'),
        (lambda: Path("model.bin").write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda: edit("model.xml", "</net>", ""), "is truncated, or is not valid XML"),
        (lambda: Path("model.xml").write_text("<?xml version='1.0'?><a/>"), "not an OpenVINO"),
        (lambda: edit("model.xml", '"MatMul"', '"Novel"'), "OpenVINO cannot read it"),
        (lambda: edit("model.xml", 'offset="0"', 'offset="x"'), "OpenVINO cannot read it"),
    ],
)
def test_a_bad_file_gets_one_clear_line_and_nothing_is_written(folder, damage, message):
    damage()
    before = contents(folder)
    done = command("fuse", "model.xml", "-o", "fused.xml")
    assert done.exit_code == 2 and done.stderr.count("\n") == 1
    assert done.stderr.startswith("error: model.xml: ") and message in done.stderr
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fuse model.bin -o fused.xml", 'pass "model.xml"'),
        ("fuse model.xml -o fused.onnx", "must end in .xml"),
        ("fuse model.xml -o fused.xml --report model.bin", "a file of its own"),
        ("fuse model.xml -o fused.xml --report fused.bin", "a file of its own"),
        ("verify model.xml model.xml --device TPU", 'no device "TPU"'),
    ],
)
def test_bad_arguments_are_refused(folder, arguments, message):
    before = contents(folder)
    done = command(*arguments.split())
    assert done.exit_code == 2 and message in done.stderr
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('op_version="2"', 'op_version="3"', "newer release"),
        ("scale=0.3", "scale=1; #error 0.3", "malformed"),
        ('layouts="bshd', 'layouts="bbbd', "malformed"),
        ("scale=0.3", "dilation=2,scale=0.3", '"dilation" is unknown'),
        ('inputs="query', 'inputs="query sinks', "malformed"),
    ],
)
def test_a_damaged_op_is_refused(old, new, message):
    fusion_pass.fuse("model.xml", "openvino-gpu", verify=False).save("fused.xml")
    edit("fused.xml", old, new)
    with pytest.raises(ModelError, match=f"fused.xml: .*{message}"):
        fusion_pass.compile_openvino("fused.xml")


def test_a_failed_save_leaves_the_older_model_whole(folder, monkeypatch):
    result, before, replace = fusion_pass.fuse("model.xml"), contents(folder), Path.replace

    def failing(source, target):
        if target.suffix == ".xml":
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(SaveError, match="No space left"):
        result.save("model.xml")
    assert contents(folder) == before and len(list(folder.iterdir())) == 2


def test_the_sources_weights_are_neither_overwritten_nor_trusted_once_changed(folder):
    Path("model.xml").rename("model.ir")
    result = fusion_pass.fuse("model.ir", verify=False)
    with pytest.raises(SaveError, match="holds the source's weights"):
        result.save("model.xml")
    with Path("model.bin").open("ab") as file:
        file.write(b"more")
    with pytest.raises(ModelError, match="weights have changed"):
        result.save("fused.xml")


@pytest.mark.parametrize("device", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.sampled(1)
def test_verify_and_bench_take_a_device(device):
    command("fuse", "model.xml", "-o", "fused.xml", "--target", "openvino-gpu")
    assert "outputs agree" in command("verify", "model.xml", "fused.xml", "--device", device).stdout
    done = command("bench", "model.xml", "fused.xml", "--device", device, "--length", 20)
    assert f"OpenVINO on {device} in " in done.stdout and "× as fast" in done.stdout


def test_verify_compares_onnx_with_ir_and_notices_a_difference():
    onnx.save(exported.load("bert.dynamo.sdpa.tf5"), "bert.onnx")
    assert command("fuse", "bert.onnx", "-o", "bert.xml", "--target", "openvino").exit_code == 0
    assert command("verify", "bert.onnx", "bert.xml").exit_code == 0
    ov.save_model(ov_nets.projected(lambda x: ov.opset13.constant(np.abs(x))), "other.xml")
    assert command("verify", "model.xml", "other.xml").exit_code == 1


def test_a_rejected_guess_at_the_inputs_does_not_spoil_the_comparison():
    model = ov_nets.converted("bert.dynamo.sdpa.tf5")
    ov.save_model(model, "bert.xml", compress_to_fp16=False)
    run = Runner(model, *(names := ([x.any_name for x in model.inputs], ["y"])), "CPU", {})
    good = {name: np.ones((2, 9), np.int64) for name in names[0]}
    want = Runner(model, *names, "CPU", {})(good)["y"]
    with pytest.raises(ModelError):
        run(good | {"attention_mask": np.ones((2, 4), np.int64)})
    np.testing.assert_array_equal(run(good)["y"], want)

    result = model.get_result()
    result.input(0).replace_source_output(ov.opset13.negative(result.input_value(0)).output(0))
    ov.save_model(model, "negated.xml", compress_to_fp16=False)
    assert command("verify", "bert.xml", "negated.xml").exit_code == 1


def test_ir_is_not_saved_over_an_onnx_sources_weights(folder):
    model = exported.load("bert.dynamo.sdpa.tf5")
    onnx.save(model, "bert.onnx", save_as_external_data=True, location="bert.bin")
    result, before = fusion_pass.fuse("bert.onnx", "openvino"), contents(folder)
    with pytest.raises(SaveError, match="holds the source's weights"):
        result.save("bert.xml")
    assert contents(folder) == before and result.report.verification.error < 1e-4


@pytest.mark.parametrize("config", ["LATENCY", {1: 2}])
def test_a_config_that_is_no_dict_of_properties_is_refused(config):
    with pytest.raises(fusion_pass.OptionError, match="config must be"):
        fusion_pass.compile_openvino("model.xml", "CPU", config)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_openvino_is_imported_only_when_needed_and_without_its_telemetry():
    done = python(
        "import sys, fusion_pass.cli; assert 'openvino' not in sys.modules;"
        "fusion_pass.fuse('model.xml'); assert 'openvino_telemetry' not in sys.modules"
    )
    assert done.returncode == 0, done.stderr


def test_without_openvino_the_error_names_the_extra():
    done = python(
        "import sys; sys.modules['openvino'] = None; sys.argv[1:] = ['inspect', 'model.xml'];"
        "import fusion_pass.cli; fusion_pass.cli.main()"
    )
    assert done.returncode == 2 and "fusion-pass[openvino]" in done.stderr
