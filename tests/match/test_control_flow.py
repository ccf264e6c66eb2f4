import numpy as np
import onnx
import pytest
from onnx import helper

import fusion_pass
from models.net import MIN, Net
from tests.support import D, H, assert_fuses, assert_same_outputs, description, qkv, qkv_feed


def outer_mask(net):
    return net.Where(net.Less(net.distance("q", "k"), 1), 0.0, MIN)


def typed(graph):
    for output in graph.output:
        output.type.tensor_type.elem_type = (
            output.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        )
    return graph


def test_both_branches_of_an_if_are_fused_with_a_mask_from_outside():
    net = Net()
    q, k, v = qkv(net)
    mask, yes, no = outer_mask(net), net.body(), net.body()
    branches = {
        "then_branch": typed(yes.finish(yes.attention(q, k, v, lambda s: yes.Add(s, mask)))),
        "else_branch": typed(no.finish(no.attention(q, v, k, lambda s: no.Tanh(s)))),
    }
    model = net.model(net.If(net.input("flag", [], bool), **branches))
    result = assert_fuses(
        model, *(qkv_feed() | {"flag": np.array(flag)} for flag in (True, False)), sites=2
    )
    assert [site.checked_on for site in result.report.sites] == ["generated"] * 2
    assert "causal" in description(result)


@pytest.mark.parametrize("declared", [["batch", H, "queries", D], None])
def test_a_loop_body_is_fused(declared):
    net = Net()
    q, k, v = qkv(net)
    mask, body = outer_mask(net), net.body()
    body.input("step", [], np.int64)
    going = body.Identity(body.input("going", [], bool))
    graph = body.finish(
        going, body.attention(body.input("state", declared), k, v, lambda s: body.Add(s, mask))
    )
    graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    assert_fuses(net.model(net.Loop(3, True, q, body=typed(graph))), qkv_feed())


def test_each_call_of_a_local_function_is_fused_with_its_own_attributes():
    net = Net()
    q, k, v = qkv(net)
    body = net.body()
    scale = body.Constant()
    body.graph.node[0].attribute.add(
        name="value_float", ref_attr_name="scale", type=onnx.AttributeProto.FLOAT
    )
    y = body.attention("a", "b", "c", lambda s: body.Add(body.Mul(s, scale), "d"))
    opsets = [helper.make_opsetid("", net.opset - 1)]
    net.functions.append(
        helper.make_function(
            "local", "Attend", list("abcd"), [y], body.graph.node, opsets, ["scale"]
        )
    )
    mask = outer_mask(net)
    first = net.Attend(q, k, v, mask, domain="local", scale=0.3)
    result = assert_fuses(
        net.model(net.Attend(first, k, v, mask, domain="local", scale=0.9)), qkv_feed(), sites=2
    )
    assert "causal" in description(result)


def test_a_loop_whose_keys_outgrow_their_declared_shape():
    net = Net()
    q, k, _ = qkv(net)
    body = net.body()
    body.input("step", [], np.int64)
    going, cache = body.Identity(body.input("going", [], bool)), body.input("cache", [2, H, 7, D])
    keep = body.Less(body.distance(q, cache), 1)
    y = body.attention(q, cache, cache, lambda s: body.Where(keep, s, MIN))
    graph = body.finish(going, body.Concat(cache, y, axis=2))
    graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    model = net.model(net.Loop(3, True, k, body=typed(graph)))
    model.graph.input[1].type.tensor_type.ClearField("shape")
    assert_same_outputs(model, fusion_pass.fuse(model).model, qkv_feed())


def test_a_scan_body_is_fused():
    net = Net()
    q, k, v = qkv(net)
    body = net.body()
    y = body.attention(body.input("one", None), k, v)
    model = net.model(net.Scan(net.unsqueeze(q, 0), body=typed(body.finish(y)), num_scan_inputs=1))
    assert_fuses(model, qkv_feed())
