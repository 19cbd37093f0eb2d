"""Defines trials, sweeps and checkpoints as the controller, agents and commands all see them."""

import re
import secrets
from typing import Annotated, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field

from isosweep.protocol.packages import Packages
from isosweep.sweepfile.schema import Params, Sweep

TrialState = Literal["queued", "running", "complete", "pruned", "failed", "cancelled", "paused"]
SweepState = Literal["running", "paused", "stopping", "finished", "stopped", "cancelled", "failed"]
Cause = Literal["error", "diverged", "too_big", "crashed", "killed", "unproven", "agent", "storage"]
"""Why an attempt failed. `unproven` may be the trial's fault or the agent's, and `agent` is known to be the agent's.

`storage` means that the weights behind its value could not be stored, as on a full disk.
"""
NoPause = Literal["unsaved", "restarted"]
"""Why a trial is not paused: its checkpoints leave some of its state out, or it has had to start again."""
TRIAL_STATES: tuple[TrialState, ...] = get_args(TrialState)
OPEN_STATES: tuple[SweepState, ...] = ("running", "paused", "stopping")
"""The states of a sweep that has not ended."""

CLIENT_HEADER = "isosweep-protocol"
"""The header in which each request gives its client's protocol number."""
CONTROLLER_HEADER = "isosweep-controller"
"""The header in which each answer gives the controller's protocol number. It also tells the answer from a proxy's."""
ErrorCode = Literal[
    "bad_input",
    "no_such_sweep",
    "no_such_file",
    "no_such_route",
    "token_refused",
    "wrong_version",
    "lease_ended",
    "database_unavailable",
    "disk_full",
]
MAX_BODY_BYTES = 2 * 2**20
MAX_CODE_BYTES = 100 * 2**20
"""The limit on a shipped project's files, and on a pickled function."""
MAX_ARCHIVE_BYTES = MAX_CODE_BYTES + 28 * 2**20
"""The limit on the archive of a sweep's shipped code, packed or unpacked."""
MAX_DATA_ENTRIES = 2000
MAX_METRICS = 500
"""How many metrics a trial's record keeps, and how many curves."""
MAX_METRIC_NAME = 200
LogKind = Literal["log", "history"]
"""An attempt's output, or what it gave to W&B."""
MAX_LOG_BYTES: dict[LogKind, int] = {"log": 16 * 2**20, "history": 256 * 2**20}
LOG_TAIL = "\nIts output ended:\n"
"""The text in a trial's error that comes between the cause and the end of the log."""

NonNegativeInt64 = Annotated[int, Field(ge=0, lt=2**63)]
ShortText = Annotated[str, Field(min_length=1, max_length=256)]
SHA256_PATTERN = "^[0-9a-f]{64}$"
Sha256 = Annotated[str, Field(pattern=SHA256_PATTERN)]
Code = dict[str, str]
"""The SHA-256 of each of a recipe's source files, by module name; or of a program's, by path."""


def new_run_id() -> str:
    """Return an id for a trial's W&B run. It is random because W&B never lets a deleted run's id be used again."""
    return secrets.token_hex(8)


def has_room_for(name: str, count: int) -> bool:
    """Return whether a trial that keeps `count` metrics, or curves, can keep one more of that name."""
    return count < MAX_METRICS and len(name) <= MAX_METRIC_NAME and name.isprintable()


class Message(BaseModel):
    """Validates a message, as the base of them all. It refuses NaN and infinity, which JSON cannot hold."""

    model_config = ConfigDict(allow_inf_nan=False)


class ErrorAnswer(Message):
    """Says why the controller refuses a request. It is the body of every such answer."""

    code: ErrorCode
    detail: str
    """The message for the user."""


class TrialRecord(Message):
    """Describes one trial. Its fields are also the keys of `sweep trials --json`, and the headings of the CSV."""

    number: int
    state: TrialState
    params: Params
    value: float | None = None
    micro_batch: int | float | None = None
    accumulation_steps: int | None = None
    updates: int = 0
    attempts: int = 0
    agent: str | None = None
    """The name of the agent of the trial's latest attempt."""
    error: str | None = None
    sampler: str | None = None
    """What chose the parameters: random, tpe, gp, cmaes, qmc, grid, freeze_thaw, ladder, or one of `EXTRA_SAMPLERS`."""
    retry_of: int | None = None
    """The number of the trial that `sweep retry` copied to make this one."""
    split_invariant: bool | None = None
    """Whether the trial's value is the same on any machine, however a batch is split. None if that is unchecked."""
    applied_lr: float | None = None
    """A recipe's `lr` after scaling."""
    noise_scale: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    """The last value of all that was logged by the latest validation, or by the end of a complete program."""
    mode: str | None = None
    """How the trial's batches were run on its latest agent: whole, step, layers or offload."""
    budget: int | float | None = None
    """The trial's rung, if the sweep has a ladder of budgets."""
    repeat_of: int | None = None
    """The number of the leader that this trial runs again with a new seed."""
    seed: int | None = None
    """The seed of a repeat."""
    code_version: str | None = None
    """A short digest of the code that the trial ran. If its attempts ran several, they are joined by "+"."""
    exact_resume: bool | None = None
    """Whether our trainer went on exactly from each checkpoint that it resumed from. None if it never resumed."""
    packages: dict[str, str] | None = None
    """The version of each package that the code imports. If its attempts had several, they are joined by ", "."""

    @property
    def has_ended(self) -> bool:
        """Return whether the trial is complete, pruned, failed or cancelled."""
        return self.state not in ("queued", "running", "paused")

    @property
    def has_own_run(self) -> bool:
        """Return whether an attempt is known to have opened its W&B run. A copy's attempts may be its original's."""
        return self.attempts > 0 and self.sampler != "inherited"

    @property
    def lasting_fields(self) -> dict[str, bool]:
        """Return the fields that are False and must stay so, since no later attempt makes up for an inexact one."""
        return {name: False for name in ("split_invariant", "exact_resume") if getattr(self, name) is False}

    @property
    def settings(self) -> str:
        """Return the parameters as one line, such as "lr=0.001 optimizer=adam"."""
        pairs = []
        for name, value in self.params.items():
            if isinstance(value, float):
                pairs.append(f"{name}={value:.4g}")
            elif value is not None:
                pairs.append(f"{name}={value}")
        if self.budget is not None:
            pairs.append(f"budget={self.budget:g}")
        if self.seed is not None and "seed" not in self.params:
            pairs.append(f"seed={self.seed}")
        return " ".join(pairs)

    def varied_settings(self, sweep: Sweep) -> str:
        """Return `settings` without the parameters that the sweep pins."""
        varied = {name: value for name, value in self.params.items() if name in sweep.varied_parameters}
        return self.model_copy(update={"params": varied}).settings

    def with_varied_settings(self, line: str, sweep: Sweep) -> str:
        """Return a line about the trial, followed by its `varied_settings` if it has any."""
        settings = self.varied_settings(sweep)
        return f"{line}: {settings}" if settings else line

    @property
    def reason(self) -> str:
        """Return the error without the end of the log."""
        return (self.error or "").partition(LOG_TAIL)[0]

    @property
    def extent(self) -> str:
        """Return how far the trial got, such as "3 updates", or nothing if it got nowhere.

        A program's updates are known only if isobatch cuts its batches. Otherwise its iterations are counted.
        """
        if not self.updates:
            return ""
        unit = "iteration" if self.micro_batch is None else "update"
        plural = "s" if self.updates > 1 else ""
        return f"{self.updates} {unit}{plural}"

    def summary(self, metric: str | None) -> str:
        """Return a line that says how the trial's latest attempt ended."""
        if self.state == "queued":
            return f"trial {self.number} will run again: {self.reason or 'it was handed back.'}"
        if self.state == "failed":
            return f"trial {self.number} failed: {self.reason}"
        if self.state == "complete" and self.error:
            return f"trial {self.number} gave no value. {self.reason}"
        value = "" if self.value is None else f": {metric} {self.value:.6g}"
        caveat = ", which depends on the machine" if value and self.split_invariant is False else ""
        after = f" after {self.extent}" if self.extent else ""
        return f"trial {self.number} {self.state}{after}{value}{caveat}"


TrialT = TypeVar("TrialT", bound=TrialRecord)


class TrialWithCurve(TrialRecord):
    """Describes a trial together with the values that it reported."""

    curve: list[float]
    """The metric at each of the sweep's `steps`."""
    cause: Cause | None = None
    """Why the trial's latest attempt failed."""
    trainer_limits: dict[str, float] | None = None
    """The `max_epochs` and `max_steps` that a program has given our trainer, where it has set them."""


class DataDigests(Message):
    """Describes the files under a sweep's `same_data` on one machine."""

    source: ShortText
    """The name of the launcher or the agent that has read the files."""
    depth: Annotated[int, Field(ge=1)]
    """How many parts of a file's path make an entry's name. The path that the sweep file gives is one part."""
    entries: Annotated[dict[str, ShortText], Field(max_length=MAX_DATA_ENTRIES)]
    """The digest of each file, or of each folder whose path has `depth` parts."""


class Imports(Message):
    """Lists what a sweep's code imports from its environment, by top-level name, as the launcher has found it."""

    required: list[ShortText] = Field(default_factory=list)
    """The names that every trial imports."""
    others: list[ShortText] = Field(default_factory=list)
    """The names that are imported only in a function, a branch or a `try`."""
    versions: Packages = Field(default_factory=dict)
    """The versions that the launcher has."""


class WandbSweep(Message):
    """Identifies a sweep's native W&B sweep."""

    sweep_id: ShortText
    entity: ShortText | None
    project: ShortText
    url: Annotated[str, Field(max_length=2000)]


class Leader(Message):
    """Holds what one of the best trials gave when it was run again over new seeds."""

    trial: int
    mean: float | None
    """The mean of the leader's values over the new seeds, or None if it failed on every seed."""
    std: float | None
    """The sample standard deviation of the leader's values, or None with fewer than two."""
    values: dict[int, float]
    """The value of each of the leader's repeats, by seed."""
    diverged: int
    """On how many seeds the leader diverged."""
    failed: int = 0
    """On how many seeds the leader gave no value for any other reason of its own, such as an error."""


class SweepStatus(Message):
    """Summarizes a sweep, as `sweep status` shows it."""

    name: str
    state: SweepState
    counts: dict[TrialState, int]
    best: TrialRecord | None
    wandb_url: str | None
    metric: str | None
    run_cap: int | None
    device_hours: float
    device_hours_left: float | None = None
    """An estimate of the device-hours still needed. It is None until there is a pace, and once the sweep has ended."""
    limit: str | None = None
    """The limit that has ended the sweep, such as run_cap."""
    error: str | None = None
    """Why the sweep has failed, or has paused by itself."""
    leaders: list[Leader] = Field(default_factory=list)
    """The trials that were repeated, in order, once all repeats have ended. The first is then `best`."""

    @property
    def needs_user(self) -> bool:
        """Return whether the sweep has failed, or has paused by itself, as it does when a disk is full."""
        return self.state == "failed" or (self.state == "paused" and self.error is not None)


class SweepSummary(SweepStatus):
    """Describes a sweep, as `sweep list` shows it."""

    created_at: float
    """When the sweep was first launched, in seconds since 1970."""
    bytes: int
    """The space that the sweep's checkpoints, logs and shipped code take in the controller's state folder."""


class AuditMark(Message):
    """Says how much of a trial's work is known to be exact. What follows it awaits the trainer's next audit."""

    checkpoint: Annotated[int, Field(ge=-1, lt=2**63)]
    """The highest `updates` up to which checkpoints are known to be exact, or -1 if only the trial's start is."""
    iterations: NonNegativeInt64
    """How many of the metric's values are exact. The exact checkpoints have counted no more than these."""


class Checkpoint(Message):
    """Describes one checkpoint file of a trial."""

    attempt: NonNegativeInt64
    updates: NonNegativeInt64
    """The number that orders and names a trial's checkpoints. A program that has not logged since its last adds 1."""
    progress: NonNegativeInt64 | None = None
    """A program's own count of updates or iterations, where that is less than `updates`."""
    size: NonNegativeInt64
    """The file's size in bytes."""
    sha256: Sha256
    resumable: bool
    """Whether training can go on from this checkpoint. It cannot from the one that is saved at the end."""
    is_result: bool
    """Whether the checkpoint's weights gave what is, so far, the trial's value."""
    # These two are the fields of `audit_mark`. They are not nested, since an upload sends the record as a query.
    audited_checkpoint: Annotated[int, Field(ge=-1, lt=2**63)] | None = None
    audited_iterations: NonNegativeInt64 | None = None

    @property
    def audit_mark(self) -> AuditMark:
        """Return how much of the run that led here is known to be exact. With nothing recorded, this file is."""
        last_exact = self.updates if self.audited_checkpoint is None else self.audited_checkpoint
        return AuditMark(checkpoint=last_exact, iterations=self.audited_iterations or 0)

    def with_audit_mark(self, mark: AuditMark) -> Self:
        """Return a copy that has this mark."""
        return self.model_copy(update={"audited_checkpoint": mark.checkpoint, "audited_iterations": mark.iterations})

    @property
    def reached(self) -> int:
        """Return how many updates or iterations the trial had made."""
        return self.updates if self.progress is None else self.progress

    @property
    def name(self) -> str:
        """Return the file's name in the trial's folder. It is made from numbers, so it cannot lead out of there."""
        return f"attempt{self.attempt}-update{self.updates}.ckpt"

    @staticmethod
    def attempt_in(name: str) -> int | None:
        """Return the attempt that wrote the file of that name, or None if it is not a checkpoint's name."""
        match = re.fullmatch(r"attempt(\d+)-update\d+\.ckpt", name)
        return int(match[1]) if match else None


class TrialCheckpoints(Message):
    """Lists the checkpoints that a trial keeps. Any other file from its attempts so far may be deleted."""

    url: str | None
    """The sweep's `checkpoint_url`, or None if the controller keeps the files."""
    folder: Annotated[str, Field(pattern="^[0-9a-f]+$")]
    """The name of the trial's folder, which is its run id."""
    attempts: NonNegativeInt64
    """How many attempts the trial had had when this list was made."""
    checkpoints: list[Checkpoint]
