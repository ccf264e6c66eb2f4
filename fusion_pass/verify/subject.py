"""What verification needs from a model, whatever its format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from fusion_pass.graph.view import Feed, Value

NUDGE = "fusion_pass/nudge"

Run = Callable[[Feed], dict[str, Any]]


class Subject(Protocol):
    """A model with the runtime that runs it. The methods that alter it return a copy."""

    def output_names(self) -> list[str]: ...

    def weight_bytes(self) -> int: ...

    def has_halves(self) -> bool: ...

    def rounds_elsewhere(self) -> bool:
        """Whether layers other than the attention may round to 16 bits where the source's don't."""

    def runner(self) -> Run:
        """With no lossy optimisation. This and the runs raise ModelError."""

    def sharing_runner(self, presents: Mapping[str, str]) -> Run | None:
        """Each of these inputs' arrays also takes the output named beside it, if that can be."""

    def may_try(self, feed: Feed) -> bool:
        """Whether a run is sure to fail cleanly if these inputs do not fit together."""

    def as_deployed(self) -> dict[str, Subject]:
        """The other ways in which users run it, each under the words for a message."""

    def widened(self) -> Subject:
        """The same graph, computed in float32."""

    def computed_names(self) -> set[str]:
        """Of the tensors that the main graph's nodes give."""

    def exposing(self, names: Iterable[str]) -> Subject:
        """With more of the main graph's tensors as outputs."""

    def nudged(self, values: Iterable[Value]) -> Subject:
        """With each element of these tensors moved at random by up to the input NUDGE of itself."""

    def with_precisions(self, modes: Mapping[str, str]) -> Subject:
        """With these modes for the fused ops of these names."""
