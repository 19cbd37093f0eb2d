"""Says which of a loader's cut batches are audited, and how closely."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

TOLERANCES = {16: 0.2, 32: 2e-4, 64: 1e-5}
"""The relative error that one tensor may have, by bits. Casts to 32 bits in many models bound the figure for 64."""
MAX_ROUNDING = 4e-3
"""The largest error that rounding in 32 bits may explain. It is the tolerance if 64 bits cannot be had."""
MAX_PARTS_OF_WHOLE = 16
"""The most parts that a batch may have if its audit is to try it whole. Offloading cannot fit a larger one."""
_ROUNDING_MARGIN = 3
"""The factor by which an error may exceed one that was shown to be rounding, and still count as rounding."""
_GAP_GROWTH = 10
_MAX_GAP = 100
_MIN_GAP_AT_END = 5
_AUDITS_OF_A_VARIATION = 2
"""How many audits must pass on batches whose parts differed in some way, before that no longer calls for one."""


@dataclass
class AuditSchedule:
    """Audits the first batch of a plan, the next, the tenth after that, and then every hundredth.

    It also audits a batch in which the guard has seen something new, and the last unless one came just before.

    Attributes:
        unaudited_since: The first update that was cut after the last audit that passed, or None if there is none.
        unaudited_mode: The mode of the unaudited updates.
        is_resumed: Whether the unaudited updates precede a checkpoint from which this run has yet to make an update.
        has_news: Whether the present batch has shown something that no earlier one did. An audit that fails on it
            says nothing against the earlier ones.
        rounding: The largest error that 32 bits have shown and 64 have not.
    """

    unaudited_since: int | None = None
    unaudited_mode: str = ""
    is_resumed: bool = False
    has_news: bool = False
    rounding: float = 0
    _plan: Hashable = None
    _gap: int = 1
    _batches_to_skip: int = 0
    _variations: set[Hashable] = field(default_factory=set)
    """The ways in which the parts of the present batch differed."""
    _passes_by_variation: Counter[Hashable] = field(default_factory=Counter)

    def is_due(self, plan: Hashable, update: int, is_last: bool) -> bool:
        """Return whether the present batch needs an audit. `plan` is equal for two batches that are cut alike."""
        if plan != self._plan or self.has_news or not self._batches_to_skip:
            return True
        is_unproven = any(self._passes_by_variation[each] < _AUDITS_OF_A_VARIATION for each in self._variations)
        return is_unproven or (is_last and self.is_overdue_at_end(update))

    @property
    def is_next_scheduled(self) -> bool:
        """Return whether an audit has passed, and the next batch that is cut will be audited whatever it does."""
        return self._plan is not None and not self._batches_to_skip

    def tolerance(self, bits: int) -> float:
        """Return the relative error that passes an audit in that many bits."""
        if bits != 32:
            return TOLERANCES[bits]
        return max(TOLERANCES[32], min(MAX_ROUNDING, _ROUNDING_MARGIN * self.rounding))

    def is_overdue_at_end(self, update: int) -> bool:
        """Return whether a run that ends with that update has made enough since its last audit to need another."""
        return self.unaudited_since is not None and update - self.unaudited_since >= _MIN_GAP_AT_END

    def note_variations(self, variations: Iterable[Hashable]) -> None:
        """Record how the parts of the present batch differed from each other."""
        self._variations.update(variations)
        self.has_news = self.has_news or any(each not in self._passes_by_variation for each in self._variations)

    def record_pass(self, plan: Hashable) -> None:
        """Record that the present batch has passed its audit."""
        if plan != self._plan:
            self._plan = plan
            self._gap = 1
            self._batches_to_skip = 0
        if self._batches_to_skip:
            self._batches_to_skip -= 1
        else:
            self._batches_to_skip = self._gap - 1
            self._gap = min(_MAX_GAP, self._gap * _GAP_GROWTH)
        self._passes_by_variation.update(self._variations)
        self.unaudited_since = None
        self.start_batch()

    def record_skip(self, update: int, mode: str) -> None:
        """Record that the present batch, which is of that update, was cut in that mode and has passed no audit."""
        self.unaudited_mode = mode
        self._batches_to_skip = max(0, self._batches_to_skip - 1)
        if self.unaudited_since is None:
            self.unaudited_since = update
        self.start_batch()

    def start_batch(self) -> None:
        """Forget what the guard has seen of the present batch."""
        self.has_news = False
        self._variations = set()
