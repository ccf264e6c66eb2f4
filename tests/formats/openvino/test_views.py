"""Dynamic lengths in the GPU plugin: views in place of copies, wherever the plugin keeps them."""

import gc

import numpy as np
import pytest

import fusion_pass
from fusion_pass.formats.openvino.op import FusionPassSDPA
from fusion_pass.formats.openvino.package import ov
from fusion_pass.op.attention import Attention, Layout, Operand, Term
from models import exported
from tests.formats.openvino.support import KERNEL, compiled, layer_counts
from tests.support import assert_close, normal

pytestmark = pytest.mark.gpu
ops = ov.opset13
HEADS = normal(1, 4, 1, 1)


def model_with(after=lambda x: [ops.softmax(x, 3)], before=lambda x: x, batch=-1):
    x = ops.parameter([batch, 4, -1, 8], np.float32)
    operands = [Operand(before(ops.multiply(x, np.float32(n))).output(0)) for n in (1, 2, 3)]
    return ov.Model(after(FusionPassSDPA.of(Attention(*operands, scale=0.1))), [x])


def checked(model, tolerance=2e-5, batch=2, **config):
    """The compiled model's layers."""
    run, want = compiled(model, "GPU", **config), compiled(model)
    for length in (5, 64, 9):
        feed = [normal(batch, 4, length, 8, seed=length)]
        assert_close(run(feed).to_tuple(), want(feed).to_tuple(), tolerance)
    return layer_counts(run)


@pytest.mark.parametrize("batch", [-1, 2])
def test_nothing_is_copied_and_fixed_sizes_stay_known(batch):
    model = model_with(batch=batch)
    layers = checked(model)
    assert (layers[KERNEL], layers["Pad"]) == (1, 0)
    assert compiled(model, "GPU").output(0).partial_shape == ov.PartialShape([batch, 4, -1, 8])


READERS = {
    "each head's factor": lambda x: [ops.multiply(x, HEADS)],
    "activation": lambda x: [ops.relu(x)],
    "concat": lambda x: [ops.concat([x, ops.relu(x)], 1)],
    "reshape": lambda x: [ops.reshape(x, [-1, 8], False)],
    "transpose": lambda x: [ops.transpose(x, [0, 2, 1, 3])],
    "reduce": lambda x: [ops.reduce_mean(x, [2], True)],
    "shape": lambda x: [ops.shape_of(x), ops.negative(x)],
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.sampled(3)
def test_whatever_reads_the_output_gets_its_true_shape(name):
    assert checked(model_with(READERS[name]), batch=1)[KERNEL] == 1  # a Concat may be in place then


def test_an_op_that_the_plugin_moves_past_a_view_brings_copies_back():
    assert checked(model_with(READERS["activation"]))["Pad"]


@pytest.mark.parametrize("reshaped", [False, True])
def test_a_part_of_a_split_is_padded_if_its_view_would_be_built_for_each_length(reshaped):
    x = ops.parameter([-1, -1, 96] if reshaped else [-1, -1, 12, 8], np.float32)
    parts = ops.split(ops.relu(x), 2, 3).outputs()
    parts = [ops.reshape(x, [0, 0, 4, 8], True).output(0) for x in parts] if reshaped else parts
    op = Attention(*(Operand(part, Layout("bshd")) for part in parts))
    run = compiled(ov.Model([ops.softmax(FusionPassSDPA.of(op), 3)], [x]), "GPU")
    assert bool(layer_counts(run)["Pad"]) == reshaped


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.sampled(1)
def test_so_is_a_tensor_that_a_convolution_reads(side):
    value = ops.tanh(x := ops.parameter([-1, 4, -1, 8], np.float32))
    output = FusionPassSDPA.of(Attention(*[Operand(value.output(0))] * 3))
    read = value if side == "input" else output
    other = ops.convolution(read, normal(4, 4, 3, 3), [1, 1], [1, 1], [1, 1], [1, 1])
    model = ov.Model([ops.softmax(output, 3), other], [x])
    assert layer_counts(compiled(model, "GPU"))["Pad"]


def test_two_requests_may_take_turns_when_the_site_makes_the_models_output():
    model = model_with(lambda x: [x])
    run, want = compiled(model, "GPU"), compiled(model)
    requests = [run.create_infer_request() for _ in range(2)]
    for which, length in ((0, 5), (1, 7), (0, 7)):
        feed = [normal(1, 4, length, 8)]
        assert_close(requests[which].infer(feed).to_tuple(), want(feed).to_tuple())


def test_going_back_to_a_bucket_makes_no_new_op():
    run, counts = compiled(model_with(), "GPU"), []
    for length in (1, 5) * 3:
        run([normal(1, 4, length, 8)])
        counts.append(sum(type(x).__name__.startswith("FusionPassSDPA_") for x in gc.get_objects()))
    assert counts[1] == counts[-1] > 0


def test_a_site_inside_an_if_does_not_cost_the_others_their_views():
    def branch(x):
        node = ops.if_op(ops.greater(ops.reduce_max(x, [0, 1, 2, 3]), np.float32(0)).output(0))
        inner = ops.parameter([-1, 4, -1, 8], np.float32)
        bodies = model_with(), ov.Model([ops.negative(inner)], [inner])
        node.set_then_body(bodies[0])
        node.set_else_body(bodies[1])
        node.set_input(x.output(0), *(body.get_parameters()[0] for body in bodies))
        return [node.set_output(*(body.get_result() for body in bodies))]

    layers = checked(model_with(branch))
    assert (layers[KERNEL], layers["Pad"]) == (1, 0)


@pytest.mark.gpu_f16
def test_operands_that_the_plugin_keeps_in_float32():
    def normalised(x):
        return ops.divide(x, ops.reduce_sum(ops.exp(x), [3], True))

    assert checked(model_with(before=normalised), 2e-2, INFERENCE_PRECISION_HINT="f16")[KERNEL]


def test_no_keys_give_zeros_when_the_plugin_makes_them():
    query, keys = (ops.parameter([-1, 4, -1, 8], np.float32) for _ in range(2))
    made = Operand(ops.relu(keys).output(0))
    model = ov.Model(
        [FusionPassSDPA.of(Attention(Operand(query.output(0)), made, made))], [query, keys]
    )
    got = compiled(model, "GPU")([normal(2, 4, 3, 8), normal(2, 4, 0, 8)])[0]
    np.testing.assert_array_equal(got, np.zeros((2, 4, 3, 8)))


def test_no_keys_give_zeros_when_the_plugin_converts_their_mask():
    query, keys = (ops.parameter([-1, 4, -1, 8], np.float32) for _ in range(2))
    mask, given = ops.parameter([-1, 1, 1, -1], bool), Operand(keys.output(0))
    terms = (Term(mask=mask.output(0), fill=-1e9),)
    op = FusionPassSDPA.of(Attention(Operand(query.output(0)), given, given, terms=terms))
    feed = [normal(2, 4, 3, 8), normal(2, 4, 0, 8), np.ones((2, 1, 1, 0), bool)]
    got = compiled(ov.Model([op], [query, keys, mask]), "GPU")(feed)[0]
    np.testing.assert_array_equal(got, np.zeros((2, 4, 3, 8)))


def test_a_constant_may_come_before_a_view():
    x, mask = ops.parameter([-1, 4, -1, 8], np.float32), ops.parameter([-1, 1, 1, -1], np.float32)
    terms = (Term(bias=mask.output(0)),)
    op = Attention(*[Operand(x.output(0))] * 3, sinks=ops.constant(HEADS).output(0), terms=terms)
    model, feed = (
        ov.Model([ops.softmax(FusionPassSDPA.of(op), 3)], [x, mask]),
        [normal(2, 4, 5, 8), normal(2, 1, 1, 5)],
    )
    run = compiled(model, "GPU")
    assert not layer_counts(run)["Pad"]
    assert_close(run(feed).to_tuple(), compiled(model)(feed).to_tuple())


def test_layers_with_the_same_sizes_work_them_out_once():
    model = fusion_pass.fuse(exported.load("albert.torchscript.sdpa.tf4"), "openvino-gpu").model
    run = compiled(model, "GPU")
    nodes = [
        x for x in run.get_runtime_model().get_ops() if x.get_rt_info()["layerType"].value == KERNEL
    ]
    assert len(nodes) == 2
    assert len({x.input_value(3).get_node().input_value(0) for x in nodes}) == 1
