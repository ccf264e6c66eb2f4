"""A stateful OpenVINO decoder of one layer, laid out as optimum-intel's exports are."""

from __future__ import annotations

import numpy as np

from fusion_pass.formats.openvino.package import OvModel, OvNode, ov

ops = ov.opset13
HEADS, SIZE, WORDS, WINDOW = 4, 16, 50, 5
MASKS = ("boolean", "infinite", "finite", "window", "alibi", "none", "by token")
_LOWEST = np.finfo(np.float32).min


def decoder(mask: str, *, stock: bool) -> OvModel:
    """`stock` gives it OpenVINO's own op."""
    rng = np.random.default_rng(0)
    ids, real, places = (
        _input(name, [-1, -1], np.int64) for name in ("input_ids", "attention_mask", "position_ids")
    )
    beams = _input("beam_idx", [-1], np.int32)

    def weights(rows: int) -> OvNode:
        return ops.constant(rng.standard_normal((rows, HEADS * SIZE), np.float32) / 4)

    x = ops.add(ops.gather(weights(WORDS), ids, 0), ops.gather(weights(200), places, 0))
    batch, assigns = ops.gather(ops.shape_of(ids), _list(0), 0), []

    def heads() -> OvNode:
        y = ops.matmul(x, weights(HEADS * SIZE), False, True)
        return ops.transpose(ops.reshape(y, _list(0, 0, HEADS, SIZE), True), _list(0, 2, 1, 3))

    def cached(part: str) -> tuple[OvNode, OvNode]:
        info = ov.op.util.VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, HEADS, -1, SIZE]), ov.Type.f32
        info.variable_id = f"past_key_values.0.{part}present.0.{part}"
        variable = ov.op.util.Variable(info)
        empty = ops.broadcast(np.float32(0), ops.concat([batch, _list(HEADS, 0, SIZE)], 0))
        past = ops.gather(ops.read_value(empty, variable), beams, 0)
        present = ops.concat([past, heads()], 2)
        assigns.append(ops.assign(present, variable))
        return past, present

    (past, key), (_, value), query = cached("key"), cached("value"), heads()
    first, new = (ops.gather(ops.shape_of(y), np.int64(n), 0) for y, n in ((past, 2), (ids, 1)))
    added = _mask(mask, first, ops.add(first, new), ids, real, batch)
    if stock:
        mixed = ops.scaled_dot_product_attention(query, key, value, added)
    else:
        scores = ops.multiply(ops.matmul(query, key, False, True), np.float32(SIZE**-0.5))
        if added.get_element_type() == ov.Type.boolean:
            scores = ops.select(added, scores, _LOWEST)
        else:
            scores = ops.add(scores, added)
        mixed = ops.matmul(ops.softmax(scores, 3), value, False, False)
    mixed = ops.reshape(ops.transpose(mixed, _list(0, 2, 1, 3)), _list(0, 0, HEADS * SIZE), True)
    logits = ops.matmul(mixed, weights(WORDS), False, True)
    logits.output(0).set_names({"logits"})
    return ov.Model([ops.result(logits)], assigns, [ids, real, places, beams])


def _mask(
    kind: str, first: OvNode, total: OvNode, ids: OvNode, real: OvNode, batch: OvNode
) -> OvNode:
    rows = ops.unsqueeze(ops.range(first, total, np.int64(1), "i64"), _list(0, 1, 3))
    columns = ops.unsqueeze(ops.range(np.int64(0), total, np.int64(1), "i64"), _list(0, 1, 2))
    keep = ops.less_equal(columns, total if kind == "none" else rows)
    keep = ops.logical_and(keep, ops.unsqueeze(ops.convert(real, bool), _list(1, 2)))
    if kind == "window":
        keep = ops.logical_and(keep, ops.greater(columns, ops.subtract(rows, np.int64(WINDOW))))
    if kind == "by token":  # odd tokens are hidden, in the first step
        even = ops.equal(ops.floor_mod(ids, np.int64(2)), np.int64(0))
        keep = ops.logical_and(keep, ops.unsqueeze(even, _list(1, 2)))
    if kind == "alibi":  # as BLOOM spells it
        counts = ops.multiply(ops.subtract(ops.cum_sum(real, np.int64(-1)), np.int64(1)), real)
        slopes = (2.0 ** -np.arange(1, HEADS + 1)).astype(np.float32).reshape(1, HEADS, 1)
        bias = ops.multiply(slopes, ops.convert(ops.unsqueeze(counts, np.int64(1)), "f32"))
        folded = ops.concat([ops.multiply(batch, _list(HEADS)), _list(1, -1)], 0)
        bias = ops.reshape(bias, folded, False)
        bias = ops.reshape(bias, ops.concat([batch, _list(HEADS, 1, -1)], 0), False)
        return ops.select(ops.logical_not(keep), _LOWEST, bias)
    if kind in ("infinite", "finite", "window"):
        fill = np.float32(-np.inf) if kind == "infinite" else _LOWEST
        return ops.select(keep, np.float32(0), fill)
    return keep


def _input(name: str, shape: list[int], dtype: type) -> OvNode:
    parameter = ops.parameter(shape, dtype, name=name)
    parameter.output(0).set_names({name})
    return parameter


def _list(*numbers: int) -> OvNode:
    return ops.constant(np.array(numbers, np.int64))
