"""Compares two model files as wholes, with no knowledge of how one came from the other."""

from __future__ import annotations

from fusion_pass.errors import MismatchError, ModelError
from fusion_pass.graph.onnx_convert import to_ir, to_proto
from fusion_pass.graph.onnx_load import ModelSource, load, name_of
from fusion_pass.graph.onnx_view import read_view
from fusion_pass.lower.native_op import precisions
from fusion_pass.match.site import Site
from fusion_pass.match.sites import find_sites
from fusion_pass.precision import BOUNDS
from fusion_pass.progress import Progress
from fusion_pass.report import Verification
from fusion_pass.runtime.ort import onnxruntime
from fusion_pass.verify.given import Inputs, read_inputs
from fusion_pass.verify.samples import Sampler
from fusion_pass.verify.whole import Baseline, Uncheckable


def verify_pair(
    a: ModelSource, b: ModelSource, inputs: Inputs | None, progress: Progress
) -> Verification:
    onnxruntime()
    progress("Reading", 0, 0)
    source, other = load(a), load(b)
    model = to_ir(source, name_of(a))
    to_ir(other, name_of(b))  # a damaged file is bad input, not a mismatch
    view = read_view(model)
    sites = [site for site in find_sites(view) if isinstance(site, Site)]
    given = None if inputs is None else read_inputs(inputs, view)
    modes = [mode for proto in (source, other) for mode in precisions(proto) if mode in BOUNDS]
    outputs = [site.replacements[0][0] for site in sites]
    outputs += [node.output for node in view.all_nodes() if node.op == "fusion_pass.SDPA"]
    # No site errors are at hand, so the queries are nudged too: scores round, not only outputs.
    outputs += [value for site in sites for value in site.attention.query.tensor.values()]
    nudge = max((BOUNDS[mode].weights / 4 for mode in modes if mode != "fp32"), default=0.0)
    progress("Comparing", 0, 0)
    try:
        baseline = Baseline(
            to_proto(model, source), view, Sampler(view, sites), given, library=True
        )
        return baseline.compare(other, outputs, nudge)
    except (Uncheckable, ModelError) as error:
        raise ModelError(f"{name_of(a)}: cannot be compared: {error}") from error
    except MismatchError as error:
        raise MismatchError(f"{name_of(b)}: {error}") from error
