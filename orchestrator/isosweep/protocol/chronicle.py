"""All that a report needs of a sweep."""

from isosweep.protocol.records import Message, SweepStatus, TrialCourse
from isosweep.sweepfile.schema import Sweep


class AttemptRecord(Message):
    """Times are seconds since 1970, on the controller's clock."""

    trial: int
    agent: str
    started_at: float
    planned_at: float | None
    """When it had built the model, probed, and made one update."""
    ended_at: float | None
    from_update: int | None
    plan: str | None
    ending: str | None
    fault: str | None


class Chronicle(Message):
    sweep: Sweep
    status: SweepStatus
    trials: list[TrialCourse]
    attempts: list[AttemptRecord]
    """In the order in which they started."""
    now: float
