"""Holds the arguments that `isobatch.Trainer` adds to Lightning's."""

from dataclasses import dataclass
from typing import Literal, get_args

from isobatch.errors import UsageError
from isobatch.plan import require_positive

SplitMode = Literal["auto", "step", "layers", "offload", "never"]
Randomness = Literal["keyed", "exact", "native"]


@dataclass
class SplitOptions:
    """Says how batches may be split. The docstring of `isobatch.Trainer` describes its arguments."""

    max_micro_batch: float | None = None
    accumulation_steps: int | None = None
    equal_micro_batches: bool = False
    memory_limit: int | None = None
    split: SplitMode = "auto"
    randomness: Randomness = "keyed"
    batch_norm_group: int | None = None
    require_exact: bool = True
    objective_name: str | None = None
    """The logged value that must be exact, if the others need not be. It may be logged after the step."""
    failed_modes: tuple[str, ...] | None = None
    """The modes that an earlier run's audit has ruled out. None unless the caller can take the run back."""
    hides_ranks: bool = False
    """Whether there are several ranks, and the script must see one device. See `Trainer.hide_ranks`."""

    def __post_init__(self) -> None:
        if self.max_micro_batch is not None:
            require_positive("max_micro_batch", self.max_micro_batch)
        if self.accumulation_steps is not None:
            require_positive("accumulation_steps", self.accumulation_steps, whole=True)
        if self.batch_norm_group is not None:
            require_positive("batch_norm_group", self.batch_norm_group, whole=True)
            self.batch_norm_group = int(self.batch_norm_group)
        _require_one_of("split", self.split, get_args(SplitMode))
        _require_one_of("randomness", self.randomness, get_args(Randomness))

    @property
    def needs_probe(self) -> bool:
        """Return whether the user has left it to the probe to choose the size of a micro-batch."""
        return self.max_micro_batch is None and self.accumulation_steps is None

    @property
    def limits_rows(self) -> bool:
        """Return whether a pass must stay small even where memory would allow more."""
        return self.max_micro_batch is not None

    @property
    def min_steps(self) -> int:
        """Return the fewest micro-batches per device that an update may have."""
        return int(self.accumulation_steps or 1)


def _require_one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, allowed))}, but it is {value!r}.")
