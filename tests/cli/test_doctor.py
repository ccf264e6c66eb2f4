import sys

import onnxruntime

from fusion_pass.kernels.library import instruction_set
from tests.support import command


def findings():
    result = command("doctor")
    assert result.exit_code == 0
    return {line[4:20].strip(): (line[:2], line[21:]) for line in result.output.splitlines()}


def test_it_reports_what_is_here():
    found = findings()
    assert found["ONNX Runtime"][1].startswith(onnxruntime.__version__)
    assert found["Instruction set"][1].startswith(instruction_set())
    assert found["OpenVINO"][0] == "ok" and "CPU" in found["OpenVINO"][1]


def test_it_says_what_to_install_for_what_is_missing(monkeypatch):
    monkeypatch.setenv("FUSION_PASS_LIBRARY", "/nowhere/library.so")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    found = findings()
    for topic, advice in [
        ("Kernel library", "reinstall"),
        ("ONNX Runtime", "fusion-pass[cpu]"),
        ("CUDA provider", "fusion-pass[cuda]"),
    ]:
        assert found[topic][0] == "--" and advice in found[topic][1]
