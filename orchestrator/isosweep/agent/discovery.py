"""Finding this machine's devices, under the names that give each to a trial."""

import os
from dataclasses import replace

from isosweep import nvml
from isosweep.agent import process
from isosweep.errors import SweepError
from isosweep.trial.channel import Ending
from isosweep.trial.job import Survey


def survey(with_free_memory: bool = False) -> Survey:
    """CUDA shows a process one MIG instance at most, and then nothing else, so those are looked at one by one."""
    names = names_with_mig(os.environ.get("CUDA_VISIBLE_DEVICES"), nvml.cards())
    looks = [_look(with_free_memory, CUDA_VISIBLE_DEVICES=name) for name in names] or [_look(with_free_memory)]
    return replace(looks[0], gpus=[gpu for look in looks for gpu in look.gpus])


def names_with_mig(listed: str | None, cards: list[tuple[str, list[str]]]) -> list[str]:
    """The visible devices, with each card that is cut up replaced by its instances. Empty if none is an instance."""
    entries = [uuid for uuid, _ in cards] if listed is None else [entry.strip() for entry in listed.split(",")]
    instances = {key: own for index, (uuid, own) in enumerate(cards) for key in (str(index), uuid)}
    names = [name for entry in entries if entry for name in instances.get(entry) or [entry]]
    return names if any(name.startswith("MIG-") for name in names) else []


def _look(with_free_memory: bool, **variables: str) -> Survey:
    if isinstance(found := process.call("isosweep.trial.survey:run", with_free_memory, **variables), Ending):
        raise SweepError(f"Cannot look at this machine's devices. {found.outcome.error}")
    assert isinstance(found, Survey)
    return found
