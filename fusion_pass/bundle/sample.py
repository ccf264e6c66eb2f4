"""One set of inputs and the outputs that they gave, with which a bundle's program checks itself."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fusion_pass.errors import MissingRuntimeError, ModelError
from fusion_pass.formats.pair import open_pair
from fusion_pass.formats.sources import ModelSource
from fusion_pass.report import Report
from fusion_pass.verify.given import Inputs, read_inputs
from fusion_pass.verify.samples import Sampler
from fusion_pass.verify.whole import Baseline, Uncheckable


def write_sample(model: ModelSource, bundle: Path, inputs: Inputs | None, report: Report) -> None:
    """Files go by position, so no name from the model becomes a path."""
    try:
        tensors = _tensors(model, inputs, report)
    except (MissingRuntimeError, Uncheckable) as reason:
        report.notes.append(f"the bundle has no sample inputs: {reason}")
        return
    (folder := bundle / "sample").mkdir()
    for name, array in tensors.items():
        np.save(folder / f"{name}.npy", np.array(array, order="C"), allow_pickle=False)


def _tensors(model: ModelSource, inputs: Inputs | None, report: Report) -> dict[str, np.ndarray]:
    pair = open_pair(model, model, None)
    view, subject = pair.view, pair.subjects[1]
    sampler, given = Sampler(view), None
    if inputs is not None:  # the program gives no input that has a default
        feed = read_inputs(inputs, view)[0]
        given = [{value.name: feed[value.name] for value in sampler.inputs}]
    try:
        baseline = Baseline(subject, view, sampler, given)
    except ModelError as error:
        raise ModelError(f"{report.model}: the inputs do not fit it: {error}") from error
    feed, results = baseline.feeds[0], baseline.tensors[0]
    tensors = {f"input{n}": feed[value.name] for n, value in enumerate(sampler.inputs)}
    try:
        baseline.require_repeatable()
        tensors |= {f"output{n}": results[name] for n, name in enumerate(subject.output_names())}
    except Uncheckable as reason:
        report.notes.append(f"the bundle's sample has no outputs to compare with: {reason}")
    if not all(isinstance(x, np.ndarray) and x.dtype.kind not in "OSU" for x in tensors.values()):
        raise Uncheckable("its program takes and gives only tensors of numbers")
    return tensors
