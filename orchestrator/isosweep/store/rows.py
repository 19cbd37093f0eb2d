"""Rows of the tables, as objects."""

import hashlib
from dataclasses import dataclass
from typing import Any

from pydantic import field_validator

from isosweep.protocol.agents import Cause
from isosweep.protocol.records import Checkpoint, Code, Holdings, Message, Mirror, SweepState, TrialCourse, TrialRecord
from isosweep.sweepfile.schema import Sweep

EXTRA_SAMPLERS = ("enqueue", "retry")
PRUNED_AT = "isosweep:pruned_at"
"""In a trial's memo: the step of the report that was answered with the verdict to prune."""


class StoredSweep(Message):
    id: int
    spec: Sweep
    family: str
    """The name that was asked for: "hubert" for "hubert-2"."""
    fingerprint: str
    """Of the file as it was launched. `sweep extend` changes `spec`, but not this."""
    code: Code | None
    state: SweepState
    ended_by: str | None
    error: str | None
    forgiven: int
    """The trials before this number do not count towards stopping a sweep whose first trials fail."""
    wandb: Mirror | None
    created_at: float
    labels: dict[str, tuple[str, str]] | None = None
    """By a digest of the parameters under `data`: the labels' fingerprint, and the agent that first had them."""

    @property
    def key(self) -> str:
        """A text that no other sweep has, in any database."""
        return hashlib.sha256(f"{self.fingerprint} {self.spec.name} {self.created_at!r}".encode()).hexdigest()[:16]


class StoredTrial(TrialCourse):
    id: int
    run_id: str
    """Names its W&B run, and its folders of checkpoints and logs."""
    checkpoints: list[Checkpoint]
    """Oldest first."""
    seconds: float
    device_seconds: float
    strikes: int
    """For attempts that were cut short since it last got further."""
    outgrew: int | None
    """The largest device memory in which it did not fit."""
    trained_in: int | None
    """The largest in which it saved a checkpoint."""
    cause: Cause | None
    memo: dict[str, Any] | None = None
    """What the search has noted: CMA-ES's state, the rungs reached in successive halving, and `PRUNED_AT`."""

    @field_validator("micro_batch")
    @classmethod
    def _whole_if_it_is(cls, size: float | None) -> Any:
        return int(size) if size is not None and size == int(size) else size

    @property
    def is_extra(self) -> bool:
        """Whether a user asked for it, so that it does not count against the cap."""
        return self.sampler in EXTRA_SAMPLERS

    @property
    def can_resume(self) -> bool:
        return any(point.resumable for point in self.checkpoints)

    @property
    def record(self) -> TrialRecord:
        return TrialRecord.model_construct(**{name: getattr(self, name) for name in TrialRecord.model_fields})

    def holdings(self, sweep: Sweep) -> Holdings:
        return Holdings(
            url=sweep.training.checkpoint_url, folder=self.run_id, attempts=self.attempts, checkpoints=self.checkpoints
        )


@dataclass(frozen=True)
class StoredAttempt:
    token: str
    sweep: str
    number: int
    agent: str
    devices: int
    ending: str | None
