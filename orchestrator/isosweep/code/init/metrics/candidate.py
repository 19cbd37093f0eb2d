"""Describes a metric that a script reports, and judges how well it suits a sweep."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from isosweep.code.init.metrics.meaning import SPREADS, Stage, is_loss
from isosweep.code.init.words import words_of


class Channel(IntEnum):
    """Says how a metric is known to leave the script. A sweep prefers the lower."""

    REPORTED = 0
    """It is passed to `isosweep.report`."""
    LOGGED = 1
    MONITORED = 2
    """A callback watches it, but the call that logs it was not found."""
    PRINTED = 3


class Mixing(Enum):
    """Says whether values from other data are given under a metric's name too."""

    NONE = auto()
    WANTED_LAST = auto()
    """They are, but each round ends with the wanted one."""
    UNORDERED = auto()


class Timing(Enum):
    """Says when a script gives a value."""

    REGULAR = auto()
    ON_IMPROVEMENT = auto()
    BEFORE_TRAINING = auto()
    PER_BATCH = auto()
    """It is given for single batches, so that its best value says little."""


@dataclass(frozen=True)
class Candidate:
    """Describes a value that could be a sweep's metric."""

    name: str
    stage: Stage
    channel: Channel
    origin: str
    goal: str | None
    """`minimize` or `maximize`, or None if nothing says which."""
    is_monitored: bool = False
    timing: Timing = Timing.REGULAR
    mixing: Mixing = Mixing.NONE
    is_loss_term: bool = False
    condition: str | None = None
    """The test in the source without which it is not logged, such as `args.use_wandb`."""
    pattern: str | None = None
    pattern_doubts: tuple[str, ...] = ()
    """Sentences on why its pattern may read the wrong number."""

    @property
    def rank(self) -> tuple[int, ...]:
        """A value that is lower for the better metric."""
        words = words_of(self.name)
        return (
            self.channel != Channel.REPORTED,
            self.timing is Timing.BEFORE_TRAINING,
            self.goal is None and (self.stage != Stage.VALIDATION or not SPREADS.isdisjoint(words)),
            self.timing is Timing.PER_BATCH,
            not self.stage.is_evaluation,
            self.mixing is Mixing.UNORDERED,
            self.stage,
            self.goal is None,
            self.mixing is not Mixing.NONE,
            self.condition is not None,
            self.channel,
            not self.is_monitored,
            self.timing is Timing.ON_IMPROVEMENT or "best" in words,
            bool(self.pattern_doubts),
            {"reward", "return"}.isdisjoint(words),  # In reinforcement learning, a loss says little.
            self.is_loss_term,
            not is_loss(self.name),
            len(words),
        )
