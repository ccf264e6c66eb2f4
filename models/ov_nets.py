"""OpenVINO test models: real exports as IR, and the forms that only OpenVINO has."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusion_pass.formats.openvino.package import OvModel, OvNode, ov
from models import exported

ops = ov.opset13


def converted(name: str) -> OvModel:
    """An export as OpenVINO reads it. Like any IR, it has no names for its axes."""
    return ov.Core().read_model(exported.load(name).SerializeToString(), b"")


def stateful(name: str) -> OvModel:
    """A decoder with its KV cache moved into variables, in the way that optimum-intel does it."""
    model = converted(name)
    pasts = [x for x in model.get_parameters() if len(x.partial_shape) == 4]
    kept = [x for x in model.get_parameters() if len(x.partial_shape) != 4]
    first, *presents = model.get_results()
    beams = ops.parameter([-1], np.int32, name="beam_idx")
    batch = ops.gather(ops.shape_of(kept[0]), [0], 0)
    assigns = []
    for index, (past, present) in enumerate(zip(pasts, presents, strict=True)):
        info = ov.op.util.VariableInfo()
        info.data_shape, info.data_type = past.partial_shape, past.element_type
        info.variable_id = f"cache{index}"
        variable = ov.op.util.Variable(info)
        heads, size = (past.partial_shape[axis].get_length() for axis in (1, 3))
        empty = ops.broadcast(np.float32(0), ops.concat([batch, np.array([heads, 0, size])], 0))
        cache = ops.gather(ops.read_value(empty, variable), beams, 0)
        for reader in past.output(0).get_target_inputs():
            reader.replace_source_output(cache.output(0))
        assigns.append(ops.assign(present.input_value(0).get_node(), variable))
    return ov.Model([first], assigns, [*kept, beams]).clone()


def operands(kv_heads: int = 4) -> list[OvNode]:
    counts = {"q": 4, "k": kv_heads, "v": kv_heads}
    return [ops.parameter([-1, n, -1, 8], np.float32, name=name) for name, n in counts.items()]


def attention(
    q: OvNode,
    k: OvNode,
    v: OvNode,
    scores: Callable[[OvNode], OvNode] = lambda x: x,
    probabilities: Callable[[OvNode], OvNode] = lambda x: x,
) -> OvNode:
    product = ops.multiply(ops.matmul(q, k, False, True), np.float32(0.3))
    return ops.matmul(probabilities(ops.softmax(scores(product), 3)), v, False, False)


def plain() -> OvModel:
    return ov.Model([attention(*(inputs := operands()))], inputs)


def projected(weights: Callable[[np.ndarray], OvNode] = ops.constant) -> OvModel:
    """Self-attention with four heads. `weights` makes a projection's matrix from its values."""
    x, rng = ops.parameter([-1, -1, 32], np.float32, name="x"), np.random.default_rng(0)

    def heads() -> OvNode:
        y = ops.matmul(x, weights(rng.standard_normal((32, 32), np.float32) / 4), False, True)
        return ops.transpose(ops.reshape(y, [0, 0, 4, 8], True), [0, 2, 1, 3])

    output = ops.transpose(attention(heads(), heads(), heads()), [0, 2, 1, 3])
    return ov.Model([ops.reshape(output, [0, 0, 32], True)], [x])


def branching() -> OvModel:
    """Attention in both branches of an If, which swap K and V."""
    inputs, flag = operands(), ops.parameter([], bool, name="flag")
    node, sides = ops.if_op(flag), [operands(), operands()]
    q, k, v = sides[1]
    results = [ops.result(attention(*sides[0])), ops.result(attention(q, v, k))]
    node.set_then_body(ov.Model([results[0]], sides[0]))
    node.set_else_body(ov.Model([results[1]], sides[1]))
    for outer, *inner in zip(inputs, *sides, strict=True):
        node.set_input(outer.output(0), *inner)
    return ov.Model([node.set_output(*results)], [*inputs, flag])
