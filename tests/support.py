"""What most tests share: running a model, and checking a fusion against its source."""

import functools
import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import fusion_pass
from fusion_pass import ModelError
from fusion_pass.cli import app
from fusion_pass.formats.onnx.proto import graphs
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.formats.onnx.verify.variants import exposing
from fusion_pass.pipeline import analyse
from fusion_pass.verify.samples import Sampler
from models.net import Net

B, H, SQ, SK, D = 2, 4, 5, 7, 8


def session(model, *, library=True, optimize=False, reuse=True, **settings):
    """Without `reuse`, the runtime trusts no axis name to share a buffer between two tensors."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_mem_reuse = 4, reuse
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # other tests need the core
    for name, value in settings.items():
        setattr(options, name, value)
    if library:
        options.register_custom_ops_library(fusion_pass.library_path())
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def run(model, feed, **options):
    return session(model, **options).run(None, feed)


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@functools.cache
def _loads_opset(opset):
    net = Net(opset)
    try:
        Runner(net.model(net.Neg(net.input("x", [1]))))
    except ModelError:
        return False
    return True


def require_opset(opset):
    if not _loads_opset(opset):
        pytest.skip(f"ONNX Runtime {onnxruntime.__version__} loads no model of opset {opset}")


def nodes(model):
    return [node for graph, _ in graphs(model.graph) for node in graph.node]


def op_counts(model):
    return Counter(node.op_type for node in nodes(model))


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def qkv(net, heads=H, kv_heads=H, size=D):
    return (
        net.input("q", ["batch", heads, "queries", size]),
        net.input("k", ["batch", kv_heads, "keys", size]),
        net.input("v", ["batch", kv_heads, "keys", size]),
    )


def qkv_feed(batch=B, heads=H, kv_heads=H, queries=SQ, keys=SK, size=D, dtype=np.float32):
    return {
        "q": normal(batch, heads, queries, size, seed=1, dtype=dtype),
        "k": normal(batch, kv_heads, keys, size, seed=2, dtype=dtype),
        "v": normal(batch, kv_heads, keys, size, seed=3, dtype=dtype),
    }


def accepted_feed(model, trial):
    sampler, run = Sampler(analyse(model).view), Runner(model)
    trials = trial, replace(trial, batch=1)  # ONNX Runtime runs some exports only on a batch of 1
    for sample in (sample for trial in trials for sample in sampler.samples(trial, search=False)):
        feed = sampler.feed(sample, sampler.inputs)
        try:
            run(feed)
        except ModelError:
            continue
        return feed
    raise AssertionError("the model accepts none of the generated inputs")


def causal(net):
    return net.Less(net.distance("q", "k"), 1)


def plain_attention(opset=18):
    net = Net(opset)
    return net.model(net.attention(*qkv(net), lambda s: net.Mul(s, 0.3)))


def assert_close(got, want, tolerance=2e-5):
    """Wherever the source is finite, which must be somewhere in each output that is not empty."""
    assert len(want)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        finite = np.isfinite(theirs)
        assert finite.any() or not theirs.size, "there is nothing to compare"
        ours, theirs = ours[finite].astype(np.float64), theirs[finite].astype(np.float64)
        # A mask's fill must not set the scale, or any difference would pass.
        scale = np.abs(theirs[theirs > -9000]).max(initial=1)
        error = np.abs(ours - theirs) / np.maximum(np.abs(theirs), scale)
        assert error.max(initial=0) <= tolerance


def finite_results(source, feeds):
    """Each feed with the source's outputs, but for those that leave some output all NaN."""
    own = session(source)
    results = [(feed, own.run(None, feed)) for feed in feeds]
    results = [x for x in results if all(np.isfinite(output).any() for output in x[1])]
    return results or pytest.skip("the source's mask hides every key, so it gives only NaN")


def assert_same_outputs(source, fused, *feeds, tolerance=2e-5):
    """On our kernel and on the op's function body, with and without the runtime's optimiser."""
    assert feeds
    wanted = [run(source, feed) for feed in feeds]
    for library, optimize in itertools.product((True, False), repeat=2):
        own = session(fused, library=library, optimize=optimize)
        for feed, want in zip(feeds, wanted, strict=True):
            assert_close(own.run(None, feed), want, tolerance)


def assert_fuses(model, *feeds, sites=1, tolerance=2e-5, **options):
    result = fusion_pass.fuse(model, **options)
    counts = op_counts(result.model)
    assert [site.reason for site in result.report.sites] == [None] * sites, str(result.report)
    assert (counts["SDPA"], counts["Softmax"]) == (sites, 0), counts
    assert_same_outputs(model, result.model, *feeds, tolerance=tolerance)
    return result


def assert_refused(model, reason):
    result = fusion_pass.fuse(model)
    (site,) = result.report.sites
    assert not site.fused
    assert reason in site.reason
    assert result.model == model


def description(result):
    return result.report.sites[0].description


def is_linear(model, feed, length):
    """Whether no tensor that the model computes has two axes of this length."""
    probe = exposing(model, (name for node in model.graph.node for name in node.output if name))
    return all(tensor.shape.count(length) < 2 for tensor in run(probe, feed))


def optimised_ops(model, folder):
    """What ONNX Runtime runs, once it has made its own fusions."""
    session(model, optimize=True, optimized_model_filepath=str(folder / "optimised.onnx"))
    return op_counts(onnx.load(folder / "optimised.onnx"))
