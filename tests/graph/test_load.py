import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_pass
from models import exported
from tests.files import BAD_FILES, save_external, with_weights
from tests.support import assert_same_outputs, plain_attention, qkv_feed, run


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    BAD_FILES[cause](path)
    with pytest.raises(fusion_pass.ModelError) as raised:
        fusion_pass.fuse(path)
    assert str(raised.value).startswith(f"{path}: ")
    assert cause in str(raised.value)


def test_weights_behind_a_hub_caches_links_are_found(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    save_external(blobs / "model.onnx", "model.onnx_data")
    snapshot.mkdir(parents=True)
    for name, digest in (("model.onnx", "11"), ("model.onnx_data", "22")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    fusion_pass.fuse(snapshot / "model.onnx").save(tmp_path / "fused.onnx")
    assert_same_outputs(with_weights(), tmp_path / "fused.onnx", qkv_feed())
    session = fusion_pass.ort_session(snapshot / "model.onnx")
    np.testing.assert_allclose(
        session.run(None, qkv_feed()), run(with_weights(), qkv_feed()), atol=1e-5
    )


def test_a_proto_whose_weights_are_elsewhere_is_rejected(tmp_path):
    proto = onnx.load(save_external(tmp_path / "model.onnx"), load_external_data=False)
    with pytest.raises(fusion_pass.ModelError, match="pass its path"):
        fusion_pass.fuse(proto)


def test_something_that_is_no_model_is_rejected():
    with pytest.raises(fusion_pass.ModelError, match="not bytes"):
        fusion_pass.fuse(plain_attention().SerializeToString())


MODELS = [plain_attention(), exported.load("llama.dynamo.sdpa.tf5")]


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_a_damaged_graph_gives_a_result_or_our_own_error(seed):
    rng, model = np.random.default_rng(seed), onnx.ModelProto()
    model.CopyFrom(MODELS[seed % 2])
    node, other = (model.graph.node[rng.integers(len(model.graph.node))] for _ in range(2))
    damage = rng.integers(6)
    if damage == 0:
        node.op_type = other.op_type
    elif damage == 1:
        node.ClearField(rng.choice(["input", "attribute", "output"]))
    elif damage == 2:
        node.input[rng.integers(len(node.input))] = rng.choice(["", other.output[0]])
    elif damage == 3:
        node.input.append(other.input[0])
    else:
        for attribute in node.attribute:
            attribute.i, attribute.type = (
                rng.integers(-9, 9),
                rng.choice([attribute.type, attribute.FLOAT]),
            )
    try:
        result = fusion_pass.fuse(model, verify=False)
    except fusion_pass.ModelError as error:
        assert "\n" not in str(error)
    else:
        assert result.model.graph.output == model.graph.output
