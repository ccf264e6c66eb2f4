"""What the pipeline needs from a format."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fusion_pass.errors import FusionPassError, our_bug
from fusion_pass.graph.view import Graph, Node
from fusion_pass.match.site import Masks, Site
from fusion_pass.passes.in_place import InPlace
from fusion_pass.verify.excerpt import Excerpt
from fusion_pass.verify.subject import Subject


@dataclass(frozen=True)
class Evidence:
    """What verification compares."""

    source: Subject
    fused: Subject
    excerpts: Sequence[Excerpt]  # one for each site
    faster_modes: Sequence[str]  # those that `auto` may try, the most precise first
    notes: Sequence[str] = ()  # what the check cannot show
    requantises: bool = False  # the fused model's 8-bit activations have other ranges
    checks_sizes: bool = False  # packing has made it refuse inputs whose sizes differ
    rounded: Subject | None = None  # the model as it was, if `unround` has changed the source
    # The same with a suspect taken out, and what to say if verification then passes.
    suspect: tuple[Callable[[Evidence], Evidence], str] | None = None


class Draft(Protocol):
    """A private copy of a model, on its way to one target."""

    target: str
    view: Graph
    masks: Masks
    fused_already: int  # ops from an earlier fusion

    def unround(self, is_wanted: Callable[[str], bool]) -> Collection[str]:
        """Takes the rounding out of these sites' scores and probabilities, and names those that
        had any. The view is then a new one."""

    def obstacle(self, site: Site) -> str | None:
        """Why the target cannot take it, if it cannot."""

    def is_dense(self, site: Site) -> bool:
        """Whether the target would give it a mask or a bias of Sq × Sk."""

    def is_settled(self, anchor: Node) -> bool:
        """Whether a site is one of those that `fused_already` counts."""

    def require_runtime(self) -> None:
        """Raises MissingRuntimeError if the model cannot be run here."""

    def rewrite(
        self, sites: Sequence[Site], *, evidence: bool, in_place: InPlace | None = None
    ) -> Evidence | None: ...

    def site_notes(self, anchor: Node) -> list[str]:
        """What the report should say of a site that has been rewritten."""

    def may_pack(self, sites: Sequence[Site]) -> bool:
        """Whether `rewrite` will look for padded tokens to leave out."""

    def is_packed(self, anchor: Node) -> bool: ...

    def still_holds(self, node: Node) -> bool: ...

    def finish(self, modes: Mapping[str, str]) -> Any:
        """The model, in which the named ops have these precisions."""

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
        """For the report: above all, where the target does not compute as it was asked to."""


class Output(Protocol):
    """A fused model that waits to be saved."""

    def model(self) -> Any: ...

    def save(self, path: Path) -> None: ...


class SiteFailure(Exception):
    """A bug of ours struck while one site was rewritten. The draft is of no more use."""

    def __init__(self, site: Site, error: Exception) -> None:
        super().__init__(our_bug(error))
        self.site = site


class PackingFailure(Exception):
    """The tokens cannot be packed after all. The draft is of no more use."""


@contextmanager
def rewriting(site: Site) -> Iterator[None]:
    """Turns any exception that we did not foresee into a SiteFailure."""
    try:
        yield
    except (FusionPassError, MemoryError):
        raise
    except Exception as error:
        raise SiteFailure(site, error) from error


@contextmanager
def packing() -> Iterator[None]:
    """Turns any exception that we did not foresee into a PackingFailure."""
    try:
        yield
    except (FusionPassError, MemoryError):
        raise
    except Exception as error:
        raise PackingFailure(our_bug(error)) from error


def has_key_masks(sites: Sequence[Site]) -> bool:
    """Whether any might tell padding from real tokens."""
    terms = (x for site in sites if not site.attention.has_cache for x in site.attention.terms)
    return any(term.mask or term.bias for term in terms)
