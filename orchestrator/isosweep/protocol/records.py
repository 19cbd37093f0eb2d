"""Trials, sweeps and checkpoints, as everyone sees them."""

import re
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from isosweep.sweepfile.schema import Params

TrialState = Literal["queued", "running", "complete", "pruned", "failed", "cancelled"]
SweepState = Literal["running", "paused", "stopping", "finished", "stopped", "cancelled", "failed"]
TRIAL_STATES: tuple[TrialState, ...] = get_args(TrialState)
OPEN_STATES: tuple[SweepState, ...] = ("running", "paused", "stopping")

CONTROLLER_HEADER = "isosweep-controller"
"""On each of a controller's answers, to tell them from a proxy's. Version 0.1.0 does not send it."""
MAX_BODY_BYTES = 2 * 2**20
LogKind = Literal["log", "history"]
"""An attempt's output, or what it gave to W&B."""
MAX_LOG_BYTES: dict[LogKind, int] = {"log": 16 * 2**20, "history": 256 * 2**20}
LOG_TAIL = "\nIts output ended:\n"
"""In a trial's error, what comes between the cause and the end of the log."""

Whole = Annotated[int, Field(ge=0, lt=2**63)]
Label = Annotated[str, Field(min_length=1, max_length=256)]
Code = dict[str, str]
"""The SHA-256 of each of a recipe's source files, by module name; or of a program's, by path."""


class Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class TrialRecord(Message):
    number: int
    state: TrialState
    params: Params
    value: float | None = None
    micro_batch: int | float | None = None
    accumulation_steps: int | None = None
    updates: int = 0
    attempts: int = 0
    agent: str | None = None
    error: str | None = None
    sampler: str | None = None
    """What chose the parameters: random, tpe, gp, cmaes, qmc, grid, enqueue or retry."""
    retry_of: int | None = None
    split_invariant: bool | None = None
    applied_lr: float | None = None
    """A recipe's `lr` after scaling."""
    noise_scale: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    """Everything that the module had logged at the latest validation."""

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def settings(self) -> str:
        """The parameters, in a line."""
        return " ".join(
            f"{k}={f'{v:.4g}' if isinstance(v, float) else v}" for k, v in self.params.items() if v is not None
        )

    @property
    def reason(self) -> str:
        """The error without the log."""
        return (self.error or "").partition(LOG_TAIL)[0]

    def summary(self, metric: str | None) -> str:
        """How its latest attempt ended."""
        if self.state == "queued":
            return f"trial {self.number} will run again: {self.reason or 'it was handed back.'}"
        if self.state == "failed":
            return f"trial {self.number} failed: {self.reason}"
        value = "" if self.value is None else f": {metric} {self.value:.6g}"
        return f"trial {self.number} {self.state}{self.extent}{value}"

    @property
    def extent(self) -> str:
        """A program's updates are known only if it trains with our trainer. Otherwise its iterations are counted."""
        unit = "iteration" if self.micro_batch is None else "update"
        return f" after {self.updates} {unit}{'s' * (self.updates > 1)}" if self.updates else ""


class TrialWithCurve(TrialRecord):
    curve: list[float]
    """The metric at each of the sweep's `steps`."""


class WandbSweep(Message):
    """The native W&B sweep."""

    sweep_id: Label
    entity: Label | None
    project: Label
    url: Annotated[str, Field(max_length=2000)]


class SweepStatus(Message):
    name: str
    state: SweepState
    counts: dict[TrialState, int]
    best: TrialRecord | None
    wandb_url: str | None
    metric: str | None
    run_cap: int | None
    device_hours: float
    device_hours_left: float | None = None
    """An estimate; None once it has ended, or until there is a pace to go by."""
    limit: str | None = None
    """Which limit has ended it, such as run_cap."""
    error: str | None = None


class Checkpoint(Message):
    attempt: Whole
    updates: Whole
    """It orders and names a trial's checkpoints, so a program that has not logged since its last one adds 1."""
    progress: Whole | None = None
    """A program's own count of updates or iterations, where that is less than `updates`."""
    size: Whole
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    resumable: bool
    """False for the one that is taken when training has ended."""
    is_result: bool
    """Whether its weights gave what is, so far, the trial's value."""

    @property
    def reached(self) -> int:
        """How far the trial had got."""
        return self.updates if self.progress is None else self.progress

    @property
    def name(self) -> str:
        """In the trial's folder. It is made of numbers alone, so it cannot lead out of there."""
        return f"attempt{self.attempt}-update{self.updates}.ckpt"

    @staticmethod
    def attempt_in(name: str) -> int | None:
        """The attempt that wrote a file of that `name`; None if it is no checkpoint's."""
        found = re.fullmatch(r"attempt(\d+)-update\d+\.ckpt", name)
        return int(found[1]) if found else None


class TrialCheckpoints(Message):
    """A trial's checkpoints. Any other from its `attempts` so far may be deleted."""

    url: str | None
    """The sweep's `checkpoint_url`; None if the controller keeps them."""
    folder: Annotated[str, Field(pattern="^[0-9a-f]+$")]
    attempts: Whole
    checkpoints: list[Checkpoint]
