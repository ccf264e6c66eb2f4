"""Packing in real exports, and in what ONNX Runtime's own tools write."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import fusion_pass
from fusion_pass.verify.compare import difference
from models import exported
from models.encoder import Encoder
from tests.passes.support import FEEDS, checked, notes, packed_sites
from tests.support import normal, op_counts, optimised_ops, run
from tests.test_pipelines import bert, optimise, quantise

FAMILIES = ("albert", "bert", "codegen", "falcon", "gemma2", "gpt_bigcode", "gpt_neo", "llama")
FAMILIES += ("mistral", "modernbert", "mpnet", "mpt", "opt", "squeezebert", "xglm")


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    "name", [x for x in exported.names() if x.split(".")[0] in FAMILIES and ".past" not in x]
)
def test_real_exports_pack_and_agree_at_their_real_tokens(name):
    result = fusion_pass.fuse(exported.load(name), unspecified_padding=True)
    assert packed_sites(result) == 2, notes(result)
    assert result.report.verification.error < (1e-2 if "fp16" in name else 1e-5)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter(FEEDS[:3])

    def get_next(self):
        return next(self._feeds, None)


def statically(form):
    def write(source, output):
        kinds = ["MatMul", "Add"]
        nodes = onnx.load(source).graph.node
        weights = [x.name for x in nodes if x.op_type in kinds and x.input[1].startswith("weight")]
        quantization.quantize_static(source, output, Calibration(), form, nodes_to_quantize=weights)

    return write


def to_four_bits(source, output):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantiser.process()
    quantiser.model.save_model_to_file(str(output))


@pytest.mark.parametrize(
    ("write", "op"),
    [
        (statically(quantization.QuantFormat.QDQ), "QuantizeLinear"),
        (statically(quantization.QuantFormat.QOperator), "QLinearMatMul"),
        (to_four_bits, "MatMulNBits"),
    ],
)
def test_models_with_fixed_ranges_pack_with_no_flag(tmp_path, write, op):
    e = Encoder()
    onnx.save(e.net.model(e.net.Gather(e.hidden, 0, axis=1)), tmp_path / "a.onnx")
    write(tmp_path / "a.onnx", tmp_path / "b.onnx")
    source = onnx.load(tmp_path / "b.onnx")
    result = fusion_pass.fuse(source)
    assert op_counts(source)[op] and packed_sites(result) == 2, result.report
    unpacked = fusion_pass.fuse(source, pack=False).model
    before, after = (optimised_ops(x, tmp_path) for x in (unpacked, result.model))
    assert all(after[x] == count for x, count in before.items() if "MatMul" in x or "Q" in x)
    for feed in FEEDS:
        assert difference(run(result.model, feed), run(unpacked, feed)) < 0.02


def test_dynamic_quantisation_needs_the_flag_and_then_ignores_the_padding(tmp_path):
    e = Encoder()
    onnx.save(e.net.model(e.net.Gather(e.hidden, 0, axis=1)), tmp_path / "a.onnx")
    quantise(tmp_path / "a.onnx", path := tmp_path / "b.onnx")
    assert "takes its range from the padding too" in notes(fusion_pass.fuse(path))
    result = fusion_pass.fuse(path, unspecified_padding=True)
    assert packed_sites(result) == 2 and "from the real tokens alone" in notes(result)
    padded = {name: x[1:2] for name, x in FEEDS[0].items()}
    alone = {name: x[:, :4] for name, x in padded.items()}
    assert difference(run(result.model, padded), run(path, alone)) < 1e-5


@pytest.mark.parametrize("steps", [[optimise], [optimise, quantise]])
def test_the_optimisers_own_ops_are_packed(tmp_path, steps):
    onnx.save(bert(), path := tmp_path / "source.onnx")
    for step in steps:
        step(path, path := tmp_path / f"{step.__name__}.onnx")
    counts = op_counts(onnx.load(path))
    assert counts["SkipLayerNormalization"] and counts["Attention"] + counts["QAttention"] == 2
    result = fusion_pass.fuse(path, unspecified_padding=True)
    assert packed_sites(result) == 2 and b"first_head" in result.model.SerializeToString()
    mask = np.arange(9) < [[9], [4]]
    feed = {"x": normal(2, 9, 32), "mask": mask.astype(np.int64)}
    want = run(bert(), feed)[0] * mask[..., None]
    assert difference(run(result.model, feed)[0], want) < (0.1 if quantise in steps else 1e-5)


@pytest.mark.parametrize("name", ["bert.dynamo.sdpa.tf5", "albert.torchscript.sdpa.tf4"])
def test_the_runtimes_own_fusions_survive(tmp_path, name):
    models = (
        fusion_pass.fuse(exported.load(name), verify=False, unspecified_padding=x).model
        for x in (False, True)
    )
    before, after = (optimised_ops(model, tmp_path) for model in models)
    kinds = [x for x in before if "Gelu" in x or "MatMul" in x or x == "Gemm"]
    assert kinds and all(after[x] == before[x] for x in kinds)
    assert len({sum(n for x, n in own.items() if "Norm" in x) for own in (before, after)}) == 1


def test_two_towers_are_packed_each_by_its_own_mask():
    towers = Encoder(), Encoder(sizes=("questions", "words"))
    models = [e.net.model(e.net.Gather(e.hidden, 0, axis=1)) for e in towers]
    for model in models:  # merging needs a rank
        model.graph.output[0].type.tensor_type.shape.dim.extend(
            [onnx.TensorShapeProto.Dimension()] * 2
        )
    source = onnx.compose.merge_models(models[0], onnx.compose.add_prefix(models[1], "b_"), [])
    feed = FEEDS[0] | {f"b_{name}": x for name, x in FEEDS[6].items()}
    assert packed_sites(checked(source, [feed])) == 4
