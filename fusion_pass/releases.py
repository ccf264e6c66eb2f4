"""The installed releases of this package and of others."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version


def own_release() -> str:
    return release_of("fusion-pass") or "not installed"


def release_of(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
