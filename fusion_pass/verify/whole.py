"""Compares whole models' outputs, and judges them against the source's own sensitivity."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from fusion_pass.errors import MismatchError, ModelError
from fusion_pass.graph.onnx_save import weight_bytes
from fusion_pass.graph.view import HALVES, Graph, Node, Unknown, Value
from fusion_pass.precision import BOUNDS
from fusion_pass.report import Verification
from fusion_pass.runtime.ort import Feed, Runner
from fusion_pass.verify import memory, variants
from fusion_pass.verify.compare import difference
from fusion_pass.verify.samples import TRIALS, Sampler

TOLERANCE = 1e-4  # a difference that needs no explaining, relative to an output's largest value
_ONE_ULP = {np.dtype(np.float32): 2**-23, HALVES[0]: 2**-10, HALVES[1]: 2**-7}


class Uncheckable(Exception):
    """The whole model cannot be compared. The message says why."""


def draws_random_numbers(node: Node) -> bool:
    if node.op == "Dropout":
        return node.optional(2) is not None and node[2].number != 0
    return node.op.startswith("Random") or node.op in ("Bernoulli", "Multinomial")


class Baseline:
    """The source's results on the given inputs, or on generated ones that it accepts."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        view: Graph,
        sampler: Sampler,
        given: Sequence[Feed] | None,
        *,
        library: bool,
        capture: Iterable[str] = (),
    ) -> None:
        if not memory.fits(weight_bytes(proto)):
            raise Uncheckable("its weights are too large to run in this machine's memory")
        self._proto, self._view, self._library = variants.as_specified(proto), view, library
        self._outputs = [value.name for value in proto.graph.output]
        self.feeds: list[Feed] = []
        self.tensors: list[dict[str, Any]] = []  # for each feed: it, the outputs and the captured
        try:
            run = Runner(variants.exposing(self._proto, capture), library=library)
        except ModelError as error:
            raise Uncheckable(str(error)) from error
        for feed in given or ():
            self._add(run, feed)
        if not given:
            self._generate(run, sampler)
        self._summary = Verification(None, "given" if given else "generated", len(self.feeds))

    def _add(self, run: Runner, feed: Feed) -> None:
        self.tensors.append({**feed, **run(feed)})
        self.feeds.append(feed)

    def _generate(self, run: Runner, sampler: Sampler) -> None:
        values = [value for node in self._view.nodes for value in node.outputs]
        failure = None
        for trial in TRIALS:
            for sample in sampler.samples(trial):
                try:
                    if not memory.fits(memory.largest_tensor(values, sample)):
                        raise ModelError("its tensors are too large for this machine's memory")
                    self._add(run, sampler.feed(sample, sampler.inputs))
                    break
                except (ModelError, Unknown) as error:
                    failure = failure or error
        if not self.feeds:
            raise Uncheckable(
                f"no valid inputs could be made, so pass some with --inputs ({failure})"
            )

    def require_repeatable(self) -> None:
        if node := next(filter(draws_random_numbers, self._view.all_nodes()), None):
            raise Uncheckable(f"it draws random numbers in {node}")

    def run(self, proto: onnx.ModelProto) -> list[dict[str, Any]]:
        """Another model's outputs on the same inputs."""
        try:
            run = Runner(variants.as_specified(proto), library=self._library)
            return [run(feed) for feed in self.feeds]
        except ModelError as error:
            raise MismatchError(f"it fails where the source runs: {error}") from error

    def compare(
        self, fused: onnx.ModelProto, outputs: Sequence[Value], modes: Iterable[str]
    ) -> Verification:
        """`outputs` are those of the source's sites, and `modes` the precisions in force."""
        self.require_repeatable()
        got = self.run(fused)
        want = [{name: tensors[name] for name in self._outputs} for tensors in self.tensors]
        error = difference(got, want)
        if error <= TOLERANCE:
            return replace(self._summary, error=error)
        ulps = [_ONE_ULP.get(value.dtype, 0) for value in outputs if value.dtype]
        nudge = max([2**-23, *ulps, *(BOUNDS[mode].weights for mode in modes if mode != "fp32")])
        truth = self._float32_results()
        closer = truth is not None and difference(got, truth) < error
        if closer:
            error = difference(got, truth)
            if error <= max(TOLERANCE, 16 * nudge):
                return replace(self._summary, error=error, against_float32=True)
        sensitivity = 0.0
        run = Runner(variants.nudged(self._proto, outputs), library=self._library)
        # A quantiser may hide the least nudge altogether, and yet be tipped by our rounding.
        for size in (nudge, 8 * nudge, 64 * nudge) if nudge < 1e-5 else (nudge, 2 * nudge):
            for _ in range(3):
                moved = [
                    run({**feed, variants.NUDGE: np.array(size, np.float32)}) for feed in self.feeds
                ]
                movement = difference(moved, want)
                sensitivity = max(sensitivity, movement if np.isfinite(movement) else 0)
            if error <= 4 * sensitivity:
                return replace(
                    self._summary, error=error, sensitivity=sensitivity, against_float32=closer
                )
        worst = max(
            self._outputs,
            key=lambda n: max(difference(g.get(n), w[n]) for g, w in zip(got, want, strict=True)),
        )
        raise MismatchError(
            f'the output "{worst}" differs by {error:.1e}; rounding explains only {sensitivity:.1e}'
        )

    def _float32_results(self) -> list[dict[str, Any]] | None:
        if not variants.has_halves(self._proto) or not memory.fits(2 * weight_bytes(self._proto)):
            return None
        try:
            run = Runner(variants.widened(self._proto), library=self._library)
            return [run(variants.widened_feed(feed)) for feed in self.feeds]
        except ModelError:
            return None
