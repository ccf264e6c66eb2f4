"""Compares two model files as wholes, with no knowledge of how one came from the other."""

from __future__ import annotations

from fusion_pass.errors import MismatchError, ModelError
from fusion_pass.formats.pair import open_pair
from fusion_pass.formats.sources import ModelSource, name_of
from fusion_pass.graph.names import OUR_OPS
from fusion_pass.match.site import Site
from fusion_pass.match.sites import find_sites
from fusion_pass.op.precision import BOUNDS
from fusion_pass.progress import Progress
from fusion_pass.report import Verification
from fusion_pass.verify.given import Inputs, read_inputs
from fusion_pass.verify.samples import Sampler
from fusion_pass.verify.whole import Baseline, Uncheckable


def verify_pair(
    a: ModelSource,
    b: ModelSource,
    inputs: Inputs | None,
    progress: Progress,
    device: str | None = None,
) -> Verification:
    """`device` is CUDA or one of OpenVINO's, for B. A then runs on the CPU."""
    progress("Reading", 0, 0)
    pair = open_pair(a, b, device)
    view, (source, other) = pair.view, pair.subjects
    sites = [site for site in find_sites(view) if isinstance(site, Site)]
    given = None if inputs is None else read_inputs(inputs, view)
    outputs = [site.output for site in sites]
    outputs += [node.output for node in view.all_nodes() if node.op in OUR_OPS]
    # No site errors are at hand, so the queries are nudged too: scores round, not only outputs.
    outputs += [value for site in sites for value in site.attention.query.tensor.values()]
    lossy = [mode for mode in pair.modes if mode in BOUNDS and mode != "fp32"]
    nudge = max((BOUNDS[mode].weights / 4 for mode in lossy), default=0.0)
    progress("Comparing", 0, 0)
    try:
        return Baseline(source, view, Sampler(view, sites), given).compare(other, outputs, nudge)
    except (Uncheckable, ModelError) as error:
        raise ModelError(f"{name_of(a)}: cannot be compared: {error}") from error
    except MismatchError as error:
        raise MismatchError(f"{name_of(b)}: {error}") from error
