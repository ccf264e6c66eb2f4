"""What a user is told of our own bugs, of an early Ctrl-C, and of a runtime that will not do."""

import ctypes
import signal
import subprocess
import sys

import onnx
import onnxruntime
import pytest

import fusion_pass
from fusion_pass.formats.onnx.targets.native import Native
from fusion_pass.match import sites
from models.net import Net
from tests.support import assert_same_outputs, command, op_counts, plain_attention, qkv, qkv_feed


@pytest.mark.parametrize(("owner", "name"), [(sites, "match_softmax"), (Native, "lower")])
@pytest.mark.parametrize("error", [IndexError, AssertionError, ZeroDivisionError])
def test_a_bug_at_one_site_is_called_ours_and_the_others_are_fused(monkeypatch, owner, name, error):
    net = Net()
    q, k, v = qkv(net)
    model = net.model(net.attention(net.attention(q, k, v), k, v))
    first, real = next(x.name for x in model.graph.node if "Soft" in x.name), getattr(owner, name)

    def failing(*arguments):
        if any(getattr(getattr(x, "anchor", x), "name", None) == first for x in arguments):
            raise error("oops")
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)
    result = fusion_pass.fuse(model)
    assert "a bug of its own" in result.report.sites[0].reason
    assert error.__name__ in result.report.sites[0].reason
    assert (op_counts(result.model)["SDPA"], op_counts(result.model)["Softmax"]) == (1, 1)
    assert_same_outputs(model, result.model, qkv_feed())


def test_a_bug_elsewhere_has_its_own_exit_status(monkeypatch, tmp_path):
    monkeypatch.setattr("fusion_pass.pipeline.describe", None)
    onnx.save(plain_attention(), tmp_path / "model.onnx")
    result = command("inspect", tmp_path / "model.onnx")
    assert result.exit_code == 70 and "a bug of its own" in result.stderr


INTERRUPTING = """
import signal, sys
class Hook:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as error:  # as an extension module's start does
                raise ImportError("initialization failed") from error
sys.meta_path.insert(0, Hook())
from fusion_pass.cli import main
main()
"""


@pytest.mark.parametrize("module", ["numpy", "typer", "onnx_ir", "onnxruntime", "openvino"])
@pytest.mark.sampled(3)
def test_ctrl_c_during_an_import_exits_130_with_no_traceback(tmp_path, module):
    onnx.save(plain_attention(), tmp_path / "model.onnx")
    output = ["out.xml", "--target", "openvino"] if module == "openvino" else ["out.onnx"]
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            INTERRUPTING.format(module=module),
            "fuse",
            "model.onnx",
            "-o",
            *output,
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr) == (130, "error: interrupted\n")
    assert not (tmp_path / output[0]).exists()


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA")
@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", ("CUDAExecutionProvider", {})])
def test_a_provider_that_does_not_start_is_named_in_a_warning(provider):
    with pytest.warns(RuntimeWarning, match="CUDAExecutionProvider did not start.*CPUExecution"):
        fusion_pass.ort_session(plain_attention(), [provider, "CPUExecutionProvider"])


def test_the_library_refuses_a_runtime_before_1_23():
    messages = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)
    def create_status(code, message):
        messages.append(message.decode())
        return 1

    table = (type(create_status) * 1)(create_status)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32)
    def get_api(version):
        return ctypes.addressof(table) if version <= 22 else None

    base = (type(get_api) * 2)(get_api)
    assert ctypes.CDLL(fusion_pass.library_path()).RegisterCustomOps(None, base)
    assert messages == ["fusion-pass needs ONNX Runtime 1.23 or newer"]
