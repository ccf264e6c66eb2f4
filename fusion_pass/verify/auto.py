"""The `auto` precision: gives each site the fastest mode that keeps the outputs in tolerance."""

from __future__ import annotations

from collections.abc import Callable, Mapping


def choose(
    modes: Mapping[str, str],
    site_errors: Mapping[str, Mapping[str, float]],
    acceptable: Callable[[Mapping[str, str]], bool],
) -> dict[str, str]:
    """Upgrades the sites in `site_errors`, which holds their errors in each mode, slowest first.

    The least affected sites go first, and bisection finds how many the model can bear, so the
    model is run a logarithmic number of times. What is returned has been seen to be acceptable.
    """
    chosen, open_sites = dict(modes), list(site_errors)
    for mode in (mode for mode in next(iter(site_errors.values()), ()) if mode != "fp32"):
        open_sites.sort(key=lambda site: site_errors[site][mode])
        good, bad = 0, len(open_sites) + 1
        count = len(open_sites)
        while count > good:
            if acceptable(chosen | dict.fromkeys(open_sites[:count], mode)):
                good = count
            else:
                bad = count
            count = (good + bad) // 2
        open_sites = open_sites[:good]
        chosen |= dict.fromkeys(open_sites, mode)
    return chosen
