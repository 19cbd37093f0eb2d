"""Defines the message by which a trial hands over a checkpoint that it has written."""

from dataclasses import dataclass
from pathlib import Path

from isosweep.protocol.records import AuditMark


@dataclass(frozen=True)
class Saved:
    """Says that a checkpoint is ready to be uploaded."""

    file: Path
    updates: int
    """The number that orders the trial's checkpoints. It is the trial's progress, unless that has not grown."""
    resumable: bool
    is_result: bool
    """Whether the checkpoint holds the weights that gave the trial's value."""
    progress: int | None = None
    """The trial's progress, where that is not `updates`."""
    audit_mark: AuditMark | None = None
    """How much of the run is known to be exact. None stands for all of it."""
