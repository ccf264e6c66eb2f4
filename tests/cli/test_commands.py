import json
import resource
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from fusion_pass.op import stored
from models import exported
from models.net import Net
from tests.formats.onnx.files import BAD_FILES, save_external
from tests.support import command, op_counts, plain_attention, qkv, qkv_feed


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(exported.load("gpt_oss.dynamo.eager.tf5"), "model.onnx")
    return tmp_path


def test_fuse_writes_the_model_a_table_and_json(folder):
    done = command("fuse", "model.onnx", "-o", "out/fused.onnx", "--report", "out/report.json")
    assert done.exit_code == 0
    assert (
        "Fused 2 of 4 sites." in done.stdout
        and "left alone: its probabilities go to" in done.stdout
    )
    assert op_counts(onnx.load("out/fused.onnx"))["SDPA"] == 2
    report = json.loads((folder / "out" / "report.json").read_text())
    assert (report["fused"], report["left_alone"], report["verification"]["input_sets"]) == (
        2,
        2,
        3,
    )
    assert (
        report["sites"][0]["description"]
        == "4 heads of 8, 2 KV heads, causal, window 4, key mask, sinks, rotary"
    )


def test_fuse_takes_precisions_and_can_skip_the_check(folder):
    name = json.loads(
        (command("inspect", "model.onnx", "--report", "r.json"), (folder / "r.json").read_text())[1]
    )["sites"][0]["name"]
    done = command(
        "fuse",
        "model.onnx",
        "-o",
        "f.onnx",
        "--no-verify",
        "--softmax-precision",
        "fast",
        "--site-precision",
        f"{name}=bf16",
    )
    assert "Nothing was checked: verification was turned off." in done.stdout
    assert [line.split()[-1] for line in done.stdout.splitlines()[1:3]] == ["bf16", "fast"]


def test_inspect_changes_nothing(folder):
    done = command("inspect", "model.onnx")
    assert done.exit_code == 0 and "Can fuse 2 of 4 sites." in done.stdout
    assert [path.name for path in folder.iterdir()] == ["model.onnx"]


def test_a_mismatch_exits_with_1_and_writes_nothing(folder, monkeypatch):
    real = stored.encode
    monkeypatch.setattr(stored, "encode", lambda found: real(replace(found, scale=1.0)))
    done = command("fuse", "model.onnx", "-o", "fused.onnx")
    assert done.exit_code == 1 and "differs from its source" in done.stderr
    assert not (folder / "fused.onnx").exists()


def test_verify_tells_a_fused_model_from_another_one():
    onnx.save(plain_attention(), "a.onnx")
    net = Net()
    other = net.model(net.attention(*qkv(net), lambda s: net.Mul(s, 0.31)))
    onnx.save(other, "c.onnx")
    np.savez("inputs.npz", **qkv_feed())
    command("fuse", "a.onnx", "-o", "b.onnx", "--softmax-precision", "fast")
    same, different = (
        command("verify", "a.onnx", name, "--inputs", "inputs.npz") for name in ("b.onnx", "c.onnx")
    )
    assert same.exit_code == 0 and "on 1 given input set" in same.stdout
    assert different.exit_code == 1 and "c.onnx: the output" in different.stderr
    assert command("verify", "a.onnx", "model.onnx").exit_code == 1


def test_bench_times_both_models_at_the_size_asked_for():
    command("fuse", "model.onnx", "-o", "fused.onnx")
    done = command(
        "bench", "model.onnx", "fused.onnx", "--batch", 3, "--length", 20, "--padded", "--runs", 2
    )
    assert done.exit_code == 0
    assert (
        "input_ids 3×20" in done.stdout
        and done.stdout.count(" ms ") == 2
        and "× as fast" in done.stdout
    )


def test_demo_fuses_checks_and_times():
    done = command("demo")
    assert done.exit_code == 0
    assert all(words in done.stdout for words in ("Fused 2 of 2", "outputs agree", "× as fast"))


def test_a_model_without_attention_is_no_error():
    net = Net()
    onnx.save(model := net.model(net.Relu(net.input("x", [3]))), "plain.onnx")
    done = command("fuse", "plain.onnx", "-o", "out.onnx")
    assert done.exit_code == 0 and "Found no attention" in done.stdout
    assert onnx.load("out.onnx") == model


@pytest.mark.parametrize("cause", BAD_FILES)
@pytest.mark.parametrize(
    "arguments",
    [["fuse", "-o", "out.onnx"], ["inspect"], ["verify", "model.onnx"], ["bench", "model.onnx"]],
)
def test_a_bad_file_gives_one_line_and_exits_with_2(folder, arguments, cause):
    path = folder / "inner" / "bad.onnx"
    path.parent.mkdir()
    BAD_FILES[cause](path)
    done = command(*arguments, path)
    (line,) = done.stderr.splitlines()
    assert done.exit_code == 2 and "bad.onnx" in line and cause in line
    assert not (folder / "out.onnx").exists()


@pytest.mark.parametrize("taken", ["./heavy.onnx", "weights.bin", "fused.onnx", "fused.onnx.data"])
def test_the_report_may_not_overwrite_a_model_or_its_weights(folder, taken):
    save_external(folder / "heavy.onnx")
    done = command("fuse", "heavy.onnx", "-o", "fused.onnx", "--report", taken)
    assert done.exit_code == 2 and "a file of its own" in done.stderr


def test_the_report_can_go_to_standard_output_alone():
    assert json.loads(command("inspect", "model.onnx", "--report", "-").stdout)["fused"] == 2


def test_a_bad_setting_is_bad_input_and_no_mismatch(monkeypatch):
    monkeypatch.setenv("FUSION_PASS_ISA", "mmx")
    done = command("fuse", "model.onnx", "-o", "fused.onnx")
    assert done.exit_code == 2 and "FUSION_PASS_ISA must be one of" in done.stderr


def test_names_from_a_model_stay_text():
    model = plain_attention()
    next(
        node for node in model.graph.node if node.op_type == "Softmax"
    ).name = "[bold]a[/x]\x1b[2J\n:smile:"
    onnx.save(model, "[red]named.onnx")
    done = command("fuse", "[red]named.onnx", "-o", "[/b]out.onnx")
    assert r"[bold]a[/x]\x1b[2J\n:smile:" in done.stdout and "Wrote [/b]out.onnx" in done.stdout


def test_a_disk_that_takes_no_more_leaves_the_older_output(folder):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    (folder / "out.onnx").write_text("older")
    arguments = [sys.executable, "-B", "-m", "fusion_pass", "fuse", "model.onnx", "-o", "out.onnx"]
    done = subprocess.run(arguments, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("error: out.onnx: cannot write it")
    assert (folder / "out.onnx").read_text() == "older"
    assert sorted(path.name for path in folder.iterdir()) == ["model.onnx", "out.onnx"]


def test_require_all_writes_nothing_if_a_site_is_left_alone(folder):
    done = command("fuse", "model.onnx", "-o", "out.onnx", "--report", "r.json", "--require-all")
    assert done.exit_code == 3 and "nothing was written" in done.stderr
    assert "is left alone: its probabilities go to" in done.stderr and "1 more" in done.stderr
    assert [path.name for path in folder.iterdir()] == ["model.onnx"]
    onnx.save(exported.load("bert.dynamo.sdpa.tf5"), "model.onnx")
    assert command("fuse", "model.onnx", "-o", "out.onnx", "--require-all").exit_code == 0
    assert op_counts(onnx.load("out.onnx"))["SDPA"] == 2
