"""Takes out the Ifs by which an inlined body of our op chooses its variant.

An optimiser folds them, but a tool that only inlines leaves every variant at every site.
"""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from fusion_pass.formats.onnx.convert import defined_in
from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.view import subgraphs
from fusion_pass.graph.view import FLOAT32, Graph, Node, Value


def take_chosen_branches(model: ir.Model, view: Graph) -> bool:
    """Puts the branch that runs in place of each such If, and says whether there was one."""
    chosen = [(node.handle, name) for node in view.all_nodes() if (name := _chosen(node))]
    if not chosen:
        return False
    editor = Editor(model, view)
    names = Counter(x.name for graph in model.graphs() for x in (*defined_in(graph), *graph))
    for node, name in chosen:
        branch = node.attributes[name].as_graph()
        own: list[ir.Value | ir.Node] = [*defined_in(branch), *branch]
        for x in own:
            if x.name and names[x.name] > 1:  # it may clash in the outer graph
                x.name = editor.names.fresh(x.name)
        for old, new in zip(node.outputs, _moved_out(branch, node), strict=True):
            editor.swap(old, editor.builder(node)("Identity", new))
    editor.finish()
    return True


def _moved_out(branch: ir.Graph, owner: ir.Node) -> list[ir.Value]:
    """The branch's outputs, once its nodes and weights are in its owner's graph."""
    assert owner.graph is not None
    outputs, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(nodes)
    owner.prepend(nodes)
    for name in list(branch.initializers):
        owner.graph.register_initializer(branch.initializers.pop(name))
    return outputs


def _chosen(node: Node) -> str | None:
    """The attribute that holds the branch to run, if the node chooses as our body does."""
    test = node[0].producer if node.op == "If" else None
    if test is None or test.op != "Less":
        return None
    variant, limit = map(_number, test.operands)
    if variant is None or limit is None:
        return None
    name, index = ("then_branch", 0) if variant < limit else ("else_branch", 1)
    return name if _is_like_a_variant(node.subgraphs[index], node) else None


def _is_like_a_variant(branch: Graph, owner: Node) -> bool:
    """It takes no inputs, holds a Softmax, and gives float32 tensors."""
    gives_tensors = [x.dtype for x in branch.outputs] == [FLOAT32] * len(owner.outputs)
    has_inputs = any(body.inputs for body in subgraphs(owner.handle))  # the view omits weights
    return gives_tensors and not has_inputs and any(x.op == "Softmax" for x in branch.all_nodes())


def _number(x: Value) -> float | None:
    """Below opset 12 the body spells a number as -LeakyRelu(-1)."""
    if x.dtype != FLOAT32:
        return None
    leaky = x.producer[0].producer if x.producer and x.producer.op == "Neg" else None
    if leaky and leaky.op == "LeakyRelu" and leaky[0].number == -1:
        alpha: float | None = leaky.attributes.get("alpha")
        return alpha
    return x.number
