"""Compares the versions of the packages that a sweep's code imports, on two machines."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

MAX_PACKAGES = 500
_Name = Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
VERSION_PATTERN = r"^[\w.+!-]{1,100}$"
Packages = Annotated[dict[_Name, Annotated[str, Field(pattern=VERSION_PATTERN)]], Field(max_length=MAX_PACKAGES)]
"""Each package's version, by the name under which it is installed. `python` is among them, as in "3.11"."""
_SEPARATOR = ", "
_HARDWARE_BUILD = re.compile(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$")
"""Matches the end of a version such as 2.8.0+cu126. Machines with different GPUs must differ in that."""


def releases_in(versions: str) -> list[str]:
    """Return the different releases in a trial's entry for one package. It has several if its attempts had several."""
    return list(dict.fromkeys(_HARDWARE_BUILD.sub("", version) for version in versions.split(_SEPARATOR)))


def merge_attempts(earlier: Mapping[str, str], latest: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of a trial that has run with the `earlier` versions, and goes on with the `latest`."""
    merged = dict(earlier)
    for name, version in latest.items():
        known = earlier[name].split(_SEPARATOR) if name in earlier else []
        merged[name] = _SEPARATOR.join(dict.fromkeys([*known, version]))
    return merged


def describe_difference(packages: Mapping[str, str], reference: Mapping[str, str], owner: str) -> str | None:
    """Return a text such as "torch 2.9.1, where the launcher has 2.8.0", or None if no shared package differs."""
    differing = [
        name for name in packages if name in reference and releases_in(packages[name]) != releases_in(reference[name])
    ]
    if not differing:
        return None
    found = " and ".join(f"{name} {packages[name]}" for name in differing)
    expected = " and ".join(reference[name] for name in differing)
    return f"{found}, where {owner} has {expected}. Install the same versions, or results may depend on the machine."
