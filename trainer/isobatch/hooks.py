"""Defines the hook by which whatever has started a program, such as a sweep, governs the trainers that it makes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol


class TrialHook(Protocol):
    """Gives a trainer a trial's limits and callbacks. Any change to it needs a new `isobatch.PROTOCOL`."""

    @property
    def split_options(self) -> Mapping[str, Any]:
        """The values of `split`, `randomness`, `batch_norm_group` or `require_exact` that replace the program's."""

    def configure(self, trainer: Any) -> None:
        """Set up a trainer that has just been made."""

    def fitting(self, trainer: Any) -> AbstractContextManager[bool]:
        """Return a context for one call to `fit`. It gives True if the program's own checkpoint must not be loaded."""


installed: TrialHook | None = None
"""The hook that every trainer in this process calls. Outside a trial there is none."""
