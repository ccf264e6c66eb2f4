import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.formats.onnx import save as onnx_save
from models.net import Net
from tests.formats.onnx.files import save_external, with_weights
from tests.support import D, assert_close, command, op_counts, plain_attention, qkv, qkv_feed, run


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_whole(path):
    assert_close(run(path, qkv_feed()), run(with_weights(), qkv_feed()))


def test_awkward_paths_and_a_folder_that_is_not_there_yet(tmp_path):
    source = save_external(tmp_path / "mes modèles" / "Modèle final.ONNX", "poids é.bin")
    target = tmp_path / "new" / "déjà vu" / "fusé 1.ONNX"
    fusion_pass.fuse(str(source)).save(str(target))
    source.with_name("poids é.bin").unlink()
    assert listing(target.parent) == ["fusé 1.ONNX", "fusé 1.ONNX.data"]
    assert_whole(target)


@pytest.mark.parametrize("weights", ["model.onnx.data", "other.bin"])
def test_the_output_may_be_the_input(tmp_path, weights):
    path = save_external(tmp_path / "model.onnx", weights)
    result, backup = fusion_pass.fuse(path), path.read_bytes()
    result.save(path)
    assert listing(tmp_path) == ["model.onnx", weights]
    assert op_counts(onnx.load(path))["SDPA"] == 1
    result.save(tmp_path / "again.onnx")
    (tmp_path / "backup.onnx").write_bytes(backup)
    for model in (path, tmp_path / "again.onnx", tmp_path / "backup.onnx", result.model):
        assert_whole(model)


def test_the_sources_weights_are_never_overwritten_for_another_output(tmp_path):
    source = save_external(tmp_path / "model.onnx", "fused.onnx.data")
    result, before = fusion_pass.fuse(source), (tmp_path / "fused.onnx.data").stat().st_ino
    for _ in range(2):
        result.save(tmp_path / "fused.onnx")
    assert listing(tmp_path) == ["fused.onnx", "fused.onnx.1.data", "fused.onnx.data", "model.onnx"]
    with pytest.raises(fusion_pass.SaveError, match="source's weights"):
        result.save(tmp_path / "fused.onnx.data")
    assert (tmp_path / "fused.onnx.data").stat().st_ino == before
    assert_whole(source)
    assert_whole(tmp_path / "fused.onnx")


@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))]
)
@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("step", range(4))
def test_a_failure_at_any_step_leaves_a_whole_model(tmp_path, monkeypatch, failure, call, step):
    older = Net()
    older = older.model(older.Add(older.input("x", [500]), np.ones(500, np.float32)))
    path, feed = tmp_path / "out" / "model.onnx", {"x": np.zeros(500, np.float32)}
    path.parent.mkdir()
    onnx.save(older, path, save_as_external_data=True, location="model.onnx.data")
    result = fusion_pass.fuse(save_external(tmp_path / "source.onnx"), verify=False)
    real, count = getattr(os, call), itertools.count()

    def failing(*arguments):
        if next(count) >= step:
            raise failure
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing)
        try:
            result.save(path)
            failed = False
        except (fusion_pass.SaveError, KeyboardInterrupt) as error:
            failed = True
            assert isinstance(error, KeyboardInterrupt) or "No space left" in str(error)
    assert failed or step >= 2
    assert not [name for name in listing(path.parent) if name.endswith(".tmp")]
    if step < 2:
        assert listing(path.parent) == ["model.onnx", "model.onnx.data"]
        assert (run(path, feed)[0] == 1).all()
    else:
        assert_whole(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "is a folder"), ("/new/", "is a folder"), ("/" + "x" * 300, "cannot write")],
)
def test_a_path_that_cannot_be_a_file_is_refused(tmp_path, name, message):
    with pytest.raises(fusion_pass.SaveError, match=message):
        fusion_pass.fuse(plain_attention()).save(f"{tmp_path}{name}")


def test_weights_that_have_changed_since_fusing_are_not_saved(tmp_path):
    result = fusion_pass.fuse(save_external(tmp_path / "model.onnx"))
    (tmp_path / "weights.bin").write_bytes(bytes(20000))
    with pytest.raises(fusion_pass.ModelError, match="have changed"):
        result.save(tmp_path / "fused.onnx")


def test_a_proto_too_large_for_one_file_gets_a_weights_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_save, "PROTO_LIMIT", 0)
    fusion_pass.fuse(with_weights()).save(tmp_path / "model.onnx")
    assert listing(tmp_path) == ["model.onnx", "model.onnx.data"]
    assert_whole(tmp_path / "model.onnx")


MEASURED = """
import re, sys, fusion_pass
fusion_pass.fuse(sys.argv[1], verify=False).save(sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's /proc")
def test_over_2_gb_of_weights_are_copied_without_being_held(tmp_path):
    rows = 2_200_000_000 // (4 * D)
    net = Net()
    table = net.graph.initializer.add(
        name="table", dims=[rows, D], data_type=onnx.TensorProto.FLOAT
    )
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    y = net.Add(net.attention(*qkv(net)), net.Gather("table", net.input("row", [], np.int64)))
    (tmp_path / "model.onnx").write_bytes(net.model(y).SerializeToString())
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * 4 * D)
        file.write(np.full(D, 5, np.float32).tobytes())
    target = tmp_path / "elsewhere" / "fused.onnx"
    try:
        command = [sys.executable, "-c", MEASURED, tmp_path / "model.onnx", target]
        peak = 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)
        assert peak < rows * 4 * D // 4
        feed = qkv_feed() | {"row": np.array(rows - 1)}
        assert_close(run(target, feed), run(tmp_path / "model.onnx", feed))
    finally:
        target.with_name("fused.onnx.data").unlink(missing_ok=True)


@pytest.mark.parametrize("keep", [shutil.move, shutil.copy])
def test_weights_that_another_model_reads_are_not_replaced(tmp_path, keep):
    folder = tmp_path / "out"
    fusion_pass.fuse(save_external(tmp_path / "base.onnx")).save(folder / "fused.onnx")
    keep(folder / "fused.onnx", folder / "v1.onnx")
    tuned = onnx.load(tmp_path / "base.onnx")
    tuned.graph.initializer[0].raw_data = bytes(len(tuned.graph.initializer[0].raw_data))
    onnx.save(tuned, tmp_path / "tuned.onnx", save_as_external_data=True, location="tuned.data")
    for _ in range(2):
        fusion_pass.fuse(tmp_path / "tuned.onnx", verify=False).save(folder / "fused.onnx")
    assert listing(folder) == ["fused.onnx", "fused.onnx.1.data", "fused.onnx.data", "v1.onnx"]
    assert_whole(folder / "v1.onnx")
    assert not run(folder / "fused.onnx", qkv_feed())[0].any()


def test_a_file_that_the_older_model_does_not_read_is_not_replaced(tmp_path):
    onnx.save(plain_attention(), tmp_path / "fused.onnx")
    (tmp_path / "fused.onnx.data").write_text("mine")
    fusion_pass.fuse(save_external(tmp_path / "in" / "model.onnx")).save(tmp_path / "fused.onnx")
    assert (tmp_path / "fused.onnx.data").read_text() == "mine"
    assert_whole(tmp_path / "fused.onnx")


def test_a_bin_file_of_no_openvino_model_is_not_replaced(tmp_path):
    (tmp_path / "model.bin").write_text("mine")
    with pytest.raises(fusion_pass.SaveError, match="belongs to no OpenVINO model"):
        fusion_pass.fuse(with_weights(), "openvino", verify=False).save(tmp_path / "model.xml")
    assert listing(tmp_path) == ["model.bin"] and (tmp_path / "model.bin").read_text() == "mine"


@pytest.mark.parametrize("target", ["native", "openvino"])
def test_paths_need_not_be_utf_8(tmp_path, target):
    odd = os.fsdecode(b"caf\xe9 100%25")
    source = save_external(tmp_path / "plain" / "model.onnx").parent.rename(tmp_path / odd)
    output = tmp_path / f"{odd}2" / f"{odd}{'.onnx' if target == 'native' else '.xml'}"
    done = command("fuse", source / "model.onnx", "-o", output, "--target", target)
    assert done.exit_code == 0 and "outputs agree" in done.stdout
    assert command("verify", source / "model.onnx", output).exit_code == 0
    assert command("fuse", output, "-o", output, "--report", output.with_name("r")).exit_code == 0
    assert command("bundle", output, "-o", source / odd, "--target", target).exit_code == 0
    if target == "native":
        got = fusion_pass.ort_session(output).run(None, qkv_feed())
        assert_close(got, run(with_weights(), qkv_feed()))


def test_the_name_of_the_ort_format_is_refused(tmp_path):
    with pytest.raises(fusion_pass.SaveError, match=r"\.ort format"):
        fusion_pass.fuse(plain_attention()).save(tmp_path / "model.ort")
    assert not listing(tmp_path)
