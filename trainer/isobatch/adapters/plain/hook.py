"""Defines the hook by which whatever has started a program, such as a sweep, governs the program's own loop."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from isobatch.errors import DoesNotFitError

Unaudited = dict[str, dict[str, list[str]]]
"""Has the layers whose cuts no audit covers, by the name of the module that was called and then by the kind of call."""


class LoopHook(Protocol):
    """Gives each rank's loop a trial's limits, and takes its news. Any change needs a new `isobatch.PROTOCOL`."""

    @property
    def limits(self) -> Mapping[str, Any]:
        """The `memory_limit` and `max_micro_batch`, which apply where they are stricter, and `equal_micro_batches`."""

    @property
    def split_options(self) -> Mapping[str, Any]:
        """The values of `split`, `randomness`, `batch_norm_group` or `require_exact` that replace the program's."""

    @property
    def failed_modes(self) -> Sequence[str]:
        """The modes that an audit has ruled out in an earlier attempt."""

    def on_start(self) -> Unaudited:
        """Take note of the first module call, and return what an earlier attempt has left unaudited."""

    def on_plan(self, plan: str, fields: dict[str, Any]) -> None:
        """Take note of a new batch plan, as text and as fields."""

    def on_update(self) -> None:
        """Take note that an optimizer has made a step."""

    def on_audit_state(self, unaudited: Unaudited) -> None:
        """Take note of what no audit covers at present. It follows every call."""

    def on_failure(self, error: DoesNotFitError) -> None:
        """Take note of an error that is about to reach the program. This may raise another in its place."""
