"""What a trial process is asked to do, and what it finds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from isosweep.protocol.agents import Tracking
from isosweep.sweepfile.schema import Params, Sweep


@dataclass(frozen=True)
class Resources:
    gpus: tuple[str, ...] = ()
    """Entries of CUDA_VISIBLE_DEVICES, one per rank. With none, the ranks run on the CPU."""
    ranks: int = 1
    threads: int = 1
    cores: int = 1
    """The trial's share, which bounds its loader workers. This and `threads` are for all ranks together."""
    memory_limit: int | None = None
    max_micro_batch: float | None = None
    has_free_memory: bool = field(default=False, compare=False)
    """Whether its share of memory was seen to be free when it got its devices."""

    @property
    def loader_workers(self) -> int:
        return max(1, self.cores // self.ranks)


@dataclass(frozen=True)
class Job:
    action: Literal["train", "rehearse", "rehearse with validation", "probe", "verify", "prepare"]
    """`rehearse` makes one update, to show whether this machine can."""
    sweep: Sweep
    number: int
    params: Params
    resources: Resources
    folder: Path
    """For the trial's own files, and offline W&B runs."""
    tracking: Tracking | None = None
    agent: str | None = None
    checkpoints: Path | None = None
    """The folder to save them in, and the history for W&B."""
    resume_from: Path | None = None
    resumed_number: int = -1
    """The `updates` of that checkpoint's record."""
    downloads: tuple[str, ...] = ()
    """The parts of LibriSpeech that `prepare` fetches first."""

    @property
    def max_micro_batch(self) -> float | None:
        """The smaller of the sweep's and the agent's."""
        limits = (self.sweep.training.max_micro_batch, self.resources.max_micro_batch)
        return min((limit for limit in limits if limit is not None), default=None)


@dataclass(frozen=True)
class Finding:
    """The answer to a probe or a verification."""

    fields: dict[str, Any]
    text: str
    passed: bool = True


@dataclass(frozen=True)
class Gpu:
    visible_as: str
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int | None
    bf16: bool

    def __str__(self) -> str:
        return f"GPU {self.visible_as} ({self.name})"

    @property
    def is_mig(self) -> bool:
        return self.visible_as.startswith("MIG-")


@dataclass(frozen=True)
class Survey:
    """The machine as a trial would find it."""

    gpus: list[Gpu] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    torch_works: bool = True
