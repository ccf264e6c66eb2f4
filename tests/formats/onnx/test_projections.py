"""When the products for a packed site's Q, K and V become one, and that the answers stay."""

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.formats.onnx.save import weight_bytes
from models.full_sized import decoder, encoder
from models.net import Net
from tests.passes.support import FEEDS, checked, packed_sites
from tests.support import assert_close, normal, op_counts, run

WIDTH, SIZE = 32, 8
PACKING = {"unspecified_padding": True}


def layer(dtype=np.float16, kv_heads=4, biased="qkv", value_size=SIZE, extra=lambda net, named: []):
    """`extra` gets the tensors by name, and gives more outputs."""
    net, named = Net(18, dtype), {}
    ids, mask = (net.input(x, ["b", "s"], np.int64) for x in ("input_ids", "attention_mask"))
    x = net.Gather(normal(50, WIDTH, dtype=dtype), ids)
    bias = net.Mul(net.Sub(1.0, net.cast(net.unsqueeze(mask, 1, 2))), float(np.finfo(dtype).min))

    def heads(name, count, size=SIZE):
        seed = ord(name)
        weights = net.weight(normal(WIDTH, count * size, seed=seed, dtype=dtype) / 6)
        y = net.MatMul(x, weights)
        named.update({f"{name} weights": weights, f"{name} product": y})
        if name in biased:
            y = net.Add(normal(count * size, seed=seed, dtype=dtype), y)
        y = net.Transpose(net.Reshape(y, [0, 0, count, size]), perm=[0, 2, 1, 3])
        return net.repeat_heads(y, count, 4 // count)

    q, k, v = heads("q", 4), heads("k", kv_heads), heads("v", kv_heads, value_size)
    y = net.attention(q, k, v, lambda s: net.Add(net.Mul(s, 0.25), bias))
    named["output"] = net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 4 * value_size])
    return net.model(named["output"], *extra(net, named))


def products(source, sites=1):
    result = checked(source, tolerance=5e-3, **PACKING)
    assert packed_sites(result) == sites
    assert weight_bytes(result.model) < weight_bytes(source) + 1000
    return op_counts(result.model)["MatMul"]


def overridable(net, named):
    net.input(named["k weights"], [WIDTH, WIDTH])
    return []


@pytest.mark.parametrize("options", [{}, {"biased": ""}, {"kv_heads": 2}], ids=str)
def test_three_products_become_one(options):
    assert products(layer(**options)) == 1


def test_layers_that_share_their_weights_share_the_joined_ones():
    assert products(encoder(np.float16, 2, WIDTH, 4), sites=2) == 2 * 4


def test_a_site_that_rotates_is_left_alone():
    result = fusion_pass.fuse(decoder(np.float16, 1, WIDTH, 4, 2), verify=False, **PACKING)
    assert (packed_sites(result), op_counts(result.model)["MatMul"]) == (1, 7)


def test_the_check_passes():
    result = fusion_pass.fuse(layer(), **PACKING)
    assert (packed_sites(result), op_counts(result.model)["MatMul"]) == (1, 1)


APART = {
    "float32": {"dtype": np.float32},
    "a key with no bias": {"biased": "qv"},
    "two head sizes": {"value_size": 4},
    "a product with another reader": {
        "extra": lambda net, named: [net.Add(named["output"], named["v product"])]
    },
    "weights with another reader": {"extra": lambda net, named: [net.Neg(named["q weights"])]},
    "weights that a caller may override": {"extra": overridable},
}


@pytest.mark.parametrize("name", APART)
def test_others_stay_apart(name):
    assert products(layer(**APART[name])) == 3


def test_external_weights_stay_on_disk(tmp_path):
    onnx.save(layer(), tmp_path / "source.onnx", save_as_external_data=True, location="weights")
    result = fusion_pass.fuse(tmp_path / "source.onnx", verify=False, **PACKING)
    result.save(tmp_path / "fused.onnx")
    assert (packed_sites(result), op_counts(result.model)["MatMul"]) == (1, 3)
    joined = fusion_pass.fuse(layer(), verify=False, **PACKING).model
    assert_close(run(tmp_path / "fused.onnx", FEEDS[0]), run(joined, FEEDS[0]), 5e-3)
