"""Verification runs a model as users do, and on axes of one name that differ in length."""

import onnx
import pytest

import fusion_pass
from models.net import MIN, Net
from tests.match.test_axis_names import alike, self_attention, with_stale_value_info
from tests.support import command, normal, plain_attention


def test_stale_sizes_that_only_the_optimiser_reads_are_a_mismatch(monkeypatch):
    monkeypatch.setattr("fusion_pass.formats.onnx.draft.restate_shapes", lambda *_: None)
    net = Net()
    x = net.input("x", ["batch", "length", 32])
    positions = net.arange(x, 1)  # the function body counts its own, from the stale sizes
    mask = net.Where(net.LessOrEqual(positions, net.unsqueeze(positions, 1)), 0.0, MIN)
    model = net.model(self_attention(net, x, x, lambda s: net.Add(s, mask)))
    projections = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"][:3]
    stated = with_stale_value_info(model, {"x": normal(1, 7, 32)}).graph.value_info
    for value in [value for value in stated if value.name not in projections]:
        stated.remove(value)  # or the source would fail too
    with pytest.raises(fusion_pass.MismatchError, match="optimisations on"):
        fusion_pass.fuse(model)


def compared(tmp_path, source, other):
    onnx.save(source, tmp_path / "a.onnx")
    onnx.save(other, tmp_path / "b.onnx")
    return command("verify", tmp_path / "a.onnx", tmp_path / "b.onnx")


def test_a_wrong_function_body_is_a_mismatch(tmp_path):
    fused = fusion_pass.fuse(plain_attention()).model
    next(node for node in fused.functions[0].node if node.op_type == "Softmax").attribute[0].i = 2
    result = compared(tmp_path, plain_attention(), fused)
    assert result.exit_code == 1 and "without our library" in result.stderr


def test_a_model_that_is_right_only_while_axes_of_one_name_agree_is_a_mismatch(tmp_path):
    def causal(from_end):
        net = Net()
        q, k, v = alike(net)
        top_left = net.Sub(net.arange(k, 2), net.unsqueeze(net.arange(q, 2), 1))
        keep = net.Less(net.distance(q, k) if from_end else top_left, 1)
        model = net.model(net.attention(q, k, v, lambda s: net.Where(keep, s, MIN)))
        model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
        return model

    assert compared(tmp_path, causal(True), causal(False)).exit_code == 1
    assert fusion_pass.fuse(causal(True)).report.verification.uneven_sets > 0
