import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.verify.compare import difference
from models import exported
from models.net import Net
from tests.formats.onnx.files import BAD_FILES, save_external, with_weights
from tests.support import assert_same_outputs, normal, plain_attention, qkv, qkv_feed, run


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


def hub_cache(root, shared, marker=True):
    """A snapshot's model, of whose two files the `shared` ones lie in the cache-wide store."""
    repository, store = root / "models--a--b", root / "blobs"
    snapshot = repository / "snapshots" / "abc" / "onnx"
    save_external(repository / "blobs" / "model.onnx", "model.onnx_data")
    snapshot.mkdir(parents=True)
    for name, digest in (("model.onnx", "11"), ("model.onnx_data", "22")):
        blob = (repository / "blobs" / name).rename(repository / "blobs" / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
        if name in shared:
            (store / digest).mkdir(parents=True)
            blob.rename(store / digest / digest)
            blob.symlink_to(f"../../blobs/{digest}/{digest}")
    if marker:
        (store / ".huggingface-shared-blobs").write_text("1")
    return snapshot / "model.onnx"


@pytest.mark.parametrize(
    "shared", [["model.onnx"], ["model.onnx_data"], ["model.onnx", "model.onnx_data"]]
)
def test_weights_in_a_hub_caches_shared_store_are_found(tmp_path, shared):
    fusion_pass.fuse(hub_cache(tmp_path, shared)).save(tmp_path / "fused.onnx")
    assert_same_outputs(with_weights(), tmp_path / "fused.onnx", qkv_feed())


def test_a_folder_that_only_looks_like_the_store_is_outside(tmp_path):
    with pytest.raises(fusion_pass.ModelError, match="lies outside"):
        fusion_pass.fuse(hub_cache(tmp_path, ["model.onnx_data"], marker=False))


TYPED = """<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>
g (map(int64, float) extra, seq(float[2]) parts, float[b,2,s,8] x)
  => (seq(map(int64, float[])) y, seq(float[]) z, float[1,2] w) <int64[2] axes = {1, 2}> {
  t = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(x, t)  p = Softmax(s)  o = MatMul(p, x)
  r = ReduceMean<keepdims=0>(o, axes)  z = SequenceInsert(parts, r)
  y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3,4,5,6,7]>(r)
  w = ai.onnx.ml.DictVectorizer<int64_vocabulary=[1,2]>(extra) }"""


@pytest.mark.parametrize("target", ["native", "onnx", "ort"])
@pytest.mark.parametrize("given", [True, False])
def test_maps_and_sequences_keep_their_types(target, given):
    model = onnx.parser.parse_model(TYPED)
    feed = {"extra": {1: 0.5}, "parts": [normal(2)], "x": normal(2, 2, 3, 8)}
    result = fusion_pass.fuse(model, target, inputs=feed if given else None)
    assert result.report.sites[0].checked_on
    assert (result.report.verification.error is not None) == given
    assert result.model.graph.input == model.graph.input
    assert result.model.graph.output == model.graph.output
    assert difference(run(result.model, feed), run(model, feed)) < 1e-5


def test_a_proto_whose_weights_are_elsewhere_is_rejected(tmp_path):
    proto = onnx.load(save_external(tmp_path / "model.onnx"), load_external_data=False)
    with pytest.raises(fusion_pass.ModelError, match="pass its path"):
        fusion_pass.fuse(proto)


def test_something_that_is_no_model_is_rejected():
    with pytest.raises(fusion_pass.ModelError, match="not bytes"):
        fusion_pass.fuse(plain_attention().SerializeToString())


MODELS = [plain_attention(), exported.load("llama.dynamo.sdpa.tf5")]


@pytest.mark.sampled(80)
@pytest.mark.parametrize("seed", range(300))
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


@pytest.mark.parametrize("with_site", [False, True])
@pytest.mark.parametrize("in_function", [False, True])
def test_a_branchs_weight_that_has_an_outer_weights_name_keeps_its_value(in_function, with_site):
    net, inner, branches = Net(), Net(), {}
    q, k, v = qkv(net)
    for name, factor in (("then_branch", 2.0), ("else_branch", 3.0)):
        body = inner.body()
        branches[name] = body.finish(body.Mul(q, factor))
    zero = net.constant(0.0)
    assert zero == branches["then_branch"].initializer[0].name
    yes = {"value": onnx.numpy_helper.from_array(np.array(True))}
    if in_function:
        y, opsets = inner.If(inner.Constant(**yes), **branches), [onnx.helper.make_opsetid("", 18)]
        net.functions.append(
            onnx.helper.make_function("x", "F", [q], [y], inner.graph.node, opsets)
        )
        y = net.F(q, domain="x")
    else:
        y = net.If(net.Constant(**yes), **branches)
    model = net.model(net.Add(y, zero), *[net.attention(q, k, v)] * with_site)
    fused, feed = fusion_pass.fuse(model).model, qkv_feed()
    assert with_site or fused == model
    assert np.array_equal(run(fused, feed)[0], 2 * feed["q"])
