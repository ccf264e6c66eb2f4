import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusion_pass.formats.onnx.convert import to_ir
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.formats.onnx.verify.variants import exposing
from fusion_pass.formats.onnx.view import read_view
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import divide, evaluate, sources, symbol_of
from fusion_pass.verify.samples import Sampler, Trial
from models import exported


def axes(*labels):
    facts = Facts()
    return facts, *(facts.axis("input", index, label) for index, label in enumerate(labels))


@given(st.lists(st.integers(-4, 4), min_size=6, max_size=6))
def test_division_undoes_multiplication(c):
    _, a, b = axes("a", "b")
    x, y = c[0] * a * b + c[1] * a + c[2], c[3] * b + c[4] * a * a + c[5]
    assert divide(x * y, y) == (x if y != 0 else None)


def test_a_remainder_is_no_quotient():
    _, a, b = axes("a", "b")
    assert divide(4 * a + 2, 4) is None and divide(a * b + 1, a) is None


def test_axes_that_broadcast_are_not_thereby_equal():
    facts, a, b = axes("a", "b")
    both = facts.broadcast(a, b)
    assert facts.resolve(a) != facts.resolve(b)
    assert facts.broadcast(both, a) == both
    assert evaluate(both, {symbol_of(a): 1, symbol_of(b): 5}, 0) == 5


def test_axes_of_one_name_are_not_thereby_equal():
    facts, a, b = axes("length", "length")
    facts.broadcast(a, b)
    assert facts.resolve(a) != facts.resolve(b)


def test_a_reshape_that_keeps_a_size_shows_that_it_was_not_stretched():
    facts, a, b = axes("a", "b")
    both = facts.broadcast(a, b)
    facts.broadcast(facts.quotient(4 * both, a, exact=True), 4)
    assert facts.resolve(both) == facts.resolve(a)


def test_a_total_is_solved_for_its_parts():
    facts, total, past, new = axes("total", "past", "new")
    facts.require_equal(past + new, total)
    assert facts.resolve(total - new) == past


def test_what_a_branch_learns_stays_inside_it():
    outer, a, b = axes("a", "b")
    inner = Facts(outer)
    inner.require_equal(a, b)
    assert inner.resolve(a) == inner.resolve(b)
    assert outer.resolve(a) != outer.resolve(b)


@pytest.mark.parametrize("name", [name for name in exported.names() if "dynamo23" not in name])
def test_inferred_shapes_are_those_of_a_real_run(name):
    proto = exported.load(name)
    view = read_view(to_ir(proto, name))
    sampler = Sampler(view)
    sample = next(sampler.samples(Trial(3, 11, "right"), search=False))
    values = [value for node in view.nodes for value in node.outputs if value.shape is not None]
    tensors = Runner(exposing(proto, [value.name for value in values]))(
        sampler.feed(sample, sampler.inputs)
    )
    decided = [
        v for v in values if all(sources(size) <= set(view.inputs) for size in view.shape(v))
    ]
    assert len(decided) > 30
    assert {v.name: sample.shape(v) for v in decided} == {
        v.name: tensors[v.name].shape for v in decided
    }


def test_a_function_of_early_sizes_is_not_defined_by_a_later_size():
    """The early layer that needs it would have to wait for the later one."""
    facts = Facts()
    early = [facts.axis("input", axis) for axis in (0, 1)]
    later = facts.axis("later", 0)
    both = facts.stretched(early)
    facts.require_equal(both, later)
    assert facts.resolve(both) == facts.resolve(later) == both
