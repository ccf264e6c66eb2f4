"""Folders: what is written, what is never harmed, and the real ONNX Runtime GenAI."""

import json
import shutil

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.formats import genai
from fusion_pass.formats.openvino.package import ov
from models import exported, ov_nets
from models.generating import genai_decoder
from models.net import Net
from tests.support import command, op_counts, plain_attention


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    model, config = genai_decoder()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    (folder / genai.CONFIG).write_text(json.dumps(config))
    (folder / "notes.txt").write_text("kept")
    return folder


def generate(folder, prompts, **search):
    og = pytest.importorskip("onnxruntime_genai")
    parameters = og.GeneratorParams(model := og.Model(str(folder)))
    parameters.set_search_options(max_length=40, min_length=40, batch_size=len(prompts), **search)
    generator = og.Generator(model, parameters)
    generator.append_tokens(np.int32(prompts))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(index).tolist() for index in range(len(prompts))]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("prompts", [[[1, 5, 9, 3]], [[1, 5, 9, 3, 7], [1, 8, 0, 0, 0]]])
def test_genai_gives_the_same_tokens_from_the_fused_folder(source, tmp_path, prompts, shared):
    done = command("fuse", source, "-o", tmp_path / "out")
    assert done.exit_code == 0 and "Fused 2 of 2 sites" in done.stdout
    (tmp_path / "out").rename(moved := tmp_path / "moved")
    model = onnx.load(moved / "model.onnx", load_external_data=False)
    model.ClearField("functions")  # so that only our library can run it
    onnx.save(model, moved / "model.onnx")
    want = generate(source, prompts, past_present_share_buffer=shared)
    assert generate(moved, prompts, past_present_share_buffer=shared) == want
    assert len(set(want[0])) > 8


def test_each_model_is_fused_and_the_rest_is_copied(tmp_path):
    source, out, net = tmp_path / "source", tmp_path / "out", Net()
    for name in ("onnx", "openvino", "1_Pooling", ".git"):
        (source / name).mkdir(parents=True)
        (source / name / "config.json").write_text("{}")
    onnx.save(exported.load("bert.dynamo.sdpa.tf5"), tmp_path / "blob")
    (source / "onnx" / "model.onnx").symlink_to(tmp_path / "blob")
    ov.save_model(ov_nets.converted("albert.torchscript.sdpa.tf4"), source / "openvino" / "m.xml")
    head = net.model(net.MatMul(net.input("x", [1, 64]), np.ones((64, 64), np.float32)))
    onnx.save(head, source / "head.onnx", save_as_external_data=True, location="head.weights")
    before = contents(source)
    report = json.loads(command("inspect", source, "--report", "-").stdout)
    assert [model["fused"] for model in report["models"]] == [0, 2, 2] and report["fused"] == 4

    fusion_pass.fuse(source).save(f"{out}/")
    after = contents(out)
    assert contents(source) == before and not (out / "onnx" / "model.onnx").is_symlink()
    assert after.keys() == before.keys() - {".git/config.json"} | {"fusion_pass.json"}
    changed = {name for name in after if after[name] != before.get(name)}
    assert changed - {"openvino/m.bin"} == {"onnx/model.onnx", "openvino/m.xml", "fusion_pass.json"}
    assert op_counts(onnx.load(out / "onnx" / "model.onnx"))["SDPA"] == 2


def test_an_older_result_is_replaced_unless_it_has_been_changed(source):
    out = source / "fused"
    for _ in range(2):
        assert command("fuse", source, "-o", out, "--no-verify").exit_code == 0
    own = {"model.onnx", "model.onnx.data", "notes.txt", genai.CONFIG, genai.LIBRARY}
    assert contents(out).keys() == own | {"fusion_pass.json"}
    (out / "mine.txt").write_text("mine")
    before, done = contents(out), command("fuse", source, "-o", out)
    assert done.exit_code == 2 and '"mine.txt" in it is no part' in done.stderr
    assert contents(out) == before


def test_each_genai_folder_of_a_repository_gets_the_library_if_it_can_use_it(source, tmp_path):
    for name in ("cpu", "dml"):
        shutil.copytree(source, tmp_path / "top" / name)
    options = {"provider_options": [{"dml": {}}]}
    (tmp_path / "top/dml" / genai.CONFIG).write_text(decoder(session_options=options))
    (tmp_path / "top/2_Normalize").mkdir()
    (tmp_path / "top/cpu/notes.txt").chmod(0o700)
    for _ in range(2):
        done = command("fuse", tmp_path / "top", "-o", out := tmp_path / "out", "--no-verify")
        assert done.exit_code == 0 and "dml/model.onnx is left as it is" in done.stdout
    assert contents(out / "dml") == contents(tmp_path / "top/dml")
    assert generate(out / "cpu", [[1, 2]]) == generate(source, [[1, 2]])
    assert (out / "cpu" / genai.LIBRARY).exists() and (out / "2_Normalize").is_dir()
    assert (out / "cpu/notes.txt").stat().st_mode & 0o777 == 0o700


def test_a_folder_may_be_fused_in_place(source):
    want = generate(source, [[1, 2, 3]])
    assert command("fuse", source, "-o", source).exit_code == 0
    assert op_counts(onnx.load(source / "model.onnx"))["SDPA"] == 2
    assert (source / "notes.txt").read_text() == "kept" and len(contents(source)) == 5
    assert generate(source, [[1, 2, 3]]) == want


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("output", ["new", "older", "source"])
def test_a_failure_leaves_everything_as_it_was(source, tmp_path, monkeypatch, failure, output):
    assert command("fuse", source, "-o", tmp_path / "older", "--no-verify").exit_code == 0
    before, copy = contents(tmp_path), shutil.copyfile

    def failing(origin, destination, **options):
        if destination.name == genai.LIBRARY:
            raise failure
        return copy(origin, destination, **options)

    monkeypatch.setattr(shutil, "copyfile", failing)
    done = command("fuse", source, "-o", tmp_path / output, "--no-verify")
    assert done.exit_code == (2 if isinstance(failure, OSError) else 130)
    assert contents(tmp_path) == before and len([*tmp_path.iterdir()]) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_gives_the_same_result(source, tmp_path, encoding):
    config = json.loads((source / genai.CONFIG).read_text()) | {"note": "café"}
    text = json.dumps(config, indent=1, ensure_ascii=False)
    (source / genai.CONFIG).write_text(text, encoding, newline="\r\n")
    fusion_pass.fuse(source, verify=False).save(tmp_path / "out")
    config["model"]["decoder"]["session_options"]["custom_ops_library"] = genai.LIBRARY
    assert json.loads((tmp_path / "out" / genai.CONFIG).read_text()) == config


def decoder(**fields):
    return json.dumps({"model": {"decoder": {"filename": "model.onnx", **fields}}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not valid JSON"),
        ('{"model": {},}', "is not valid JSON"),
        ("[]", 'has no "model" with a "decoder"'),
        (decoder(filename="gone.onnx"), 'its model file "gone.onnx" is missing'),
        (decoder(filename=3), "its model file 3 is missing"),
        (decoder(session_options=[]), '"session_options" are malformed'),
        (decoder(session_options={"custom_ops_library": "x.so"}), "names a library already"),
        (decoder(session_options={"provider_options": [{"dml": {}}]}), 'provider "dml" has no'),
    ],
)
def test_a_config_that_cannot_be_used_is_named(source, tmp_path, text, message):
    (source / genai.CONFIG).write_text(text)
    done = command("fuse", source, "-o", tmp_path / "out")
    assert done.exit_code == 2 and genai.CONFIG in done.stderr and message in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_folder_with_no_model_or_a_broken_one_is_named(tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    assert "holds no ONNX or OpenVINO model" in command("inspect", folder).stderr
    onnx.save(plain_attention(), folder / "a.onnx")
    (folder / "b.onnx").write_bytes(b"\xff" * 9)
    done = command("fuse", folder, "-o", tmp_path / "out")
    assert done.exit_code == 2 and "b.onnx" in done.stderr and not (tmp_path / "out").exists()
