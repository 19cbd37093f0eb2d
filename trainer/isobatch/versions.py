"""Names the lowest versions of Python and of the libraries that the trainer supports, without importing any."""

import re

LOWEST = {"torch": (2, 8), "lightning": (2, 5), "transformers": (5, 6)}
"""Each package's lowest major and minor version, which `pyproject.toml` states too.

transformers 5.3 to 5.5.0 divide the loss by the accumulation steps twice, so a trial would differ from a plain run.
"""
LOWEST_PYTHON = (3, 10)
"""The lowest Python in which the trainer runs, when an agent lends it to a script's environment."""
LOWEST_PYTHON_FOR_RANKS = (3, 11)
"""The lowest Python that says which expression of a line is running, which `Trainer.hide_ranks` must know."""
NEEDS_NEWER_PYTHON_FOR_RANKS = "replace_trainer needs Python 3.11 or newer for several devices. Use that, or only one."
TESTED = {"torch": "2.16", "lightning": "2.6", "torchmetrics": "1.9"}
"""The latest version of each library that the tests have passed with."""


def why_too_old(package: str, version: str) -> str | None:
    """Return a message with the remedy if that version of a package in `LOWEST` is too old, and else None.

    Only the first two numbers count, so a build such as NVIDIA's `2.8.0a0+5228986` passes for 2.8.
    """
    found = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if found >= LOWEST[package]:
        return None
    major, minor = LOWEST[package]
    return f"{package} {version} is too old for isobatch's trainer. Install {package} {major}.{minor} or newer."
