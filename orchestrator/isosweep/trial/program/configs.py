"""Writes the copies of a project's configs that `${config:...}` stands for, with the trial's parameters in them."""

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from isosweep import temporary_files
from isosweep.sweepfile import command
from isosweep.sweepfile.config_files import assign_to_files, merged_text
from isosweep.trial.messages import Job


@contextmanager
def config_copies(job: Job, params: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Give each copy's path by the path that the command has, and delete the copies afterwards.

    Raises `InputError` if a config cannot be read, or cannot hold a parameter.
    """
    originals = {written: command.config_file(written) for written in command.config_paths(job.sweep.command or ())}
    files = list(dict.fromkeys(originals.values()))
    copies = {}
    with ExitStack() as stack:
        for index, (file, names) in enumerate(assign_to_files(files, params).items()):
            text = merged_text(file, {name: params[name] for name in names})
            copies[file] = _write_copy(job, file, text, fallback_dir=job.work_dir / f"config{index}")
            stack.callback(copies[file].unlink, missing_ok=True)
        yield {written: str(copies[file]) for written, file in originals.items()}


def _write_copy(job: Job, original: Path, text: str, fallback_dir: Path) -> Path:
    """Write the copy beside the original, where the relative paths in it lead to the same files, if that is allowed."""
    assert job.tracking is not None
    folder = original.absolute().parent
    if not os.access(folder, os.W_OK):
        folder = fallback_dir
        folder.mkdir()
    stem = f"{original.stem}-trial-{job.number}-{job.tracking.run_id}"
    for left_by_killed_attempt in folder.glob(f"{glob.escape(stem)}-*{original.suffix}"):
        left_by_killed_attempt.unlink(missing_ok=True)
    copy = folder / f"{stem}-{job.tracking.attempt}{original.suffix}"
    temporary_files.record(job.work_dir, copy)
    copy.touch(mode=0o600)  # A value may come from an environment variable that holds a secret.
    copy.write_text(text, encoding="utf-8")
    return copy
