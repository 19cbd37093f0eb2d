"""Records everything that an attempt gives to W&B, so that `sweep sync` can deliver whatever did not arrive.

A history is a file with one entry on each line. An entry is a JSON object with one of these keys:

- `version`: the file's format.
- `open`: a run was opened. It holds the run's name, group and commit, and the `folder` of an offline run.
- `config`, `summary`, `tags`: what to add to that part of the run.
- `define`: the arguments of `define_metric`.
- `log`: one row. The `step` and `commit` arguments of `wandb.log` stand beside it, if they were given.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from isosweep import _compat
from isosweep.errors import SweepError
from isosweep.protocol.records import MAX_LOG_BYTES
from isosweep.script.wandb_steps import STEP_KEY

VERSION = 1
FILE = "history"
PREVIOUS_FILE = "previous-history"
"""The end of the previous attempt's history, which the agent puts beside `FILE`."""

Entry = dict[str, Any]


class History:
    """Writes one attempt's history, and numbers its rows.

    With no folder, nothing is written. Nor is anything past the size that the controller takes.
    """

    def __init__(self, folder: Path | None, attempt: int) -> None:
        self._folder = folder
        self._attempt = attempt
        self._file = None if folder is None else (folder / FILE).open("ab", buffering=0)
        self._row_count = 0
        self._size = 0
        self.append({"version": VERSION})

    def append(self, entry: Entry) -> None:
        """Write an entry. One that the disk refuses is lost, so that the trial can go on."""
        if self._file is None:
            return
        line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
        self._size += len(line)
        if self._size <= MAX_LOG_BYTES["history"]:
            with suppress(OSError):
                self._file.write(line)

    def number_next_row(self, step: int | None = None) -> dict[str, int]:
        """Return the keys to add to the next row: its number, and the `step` that it is logged with, if any."""
        self._row_count += 1
        keys = {row_counter_key(self._attempt): self._row_count}
        if step is not None:
            keys[STEP_KEY] = step
        return keys

    def take_missing_rows(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of `add_missing_rows` for the previous attempt, given the resumed run's summary.

        They are returned only once. They are empty if no row is missing, and also where only `sweep sync` can mend the
        run: that attempt was offline, or more rows are missing than the agent has fetched.
        """
        if self._folder is None:
            return {}
        file = self._folder / PREVIOUS_FILE
        if not file.exists():
            return {}
        entries = list(read([file.read_bytes()]))
        file.unlink()
        counter_key = row_counter_key(self._attempt - 1)
        rows_present = int(summary.get(counter_key) or 0)
        row_numbers = [entry["log"].get(counter_key, 0) for entry in entries if "log" in entry]
        was_offline = any(offline_folder(entry) for entry in entries)
        if was_offline or rows_present + 1 not in row_numbers:
            return {}
        return {"entries": entries, "counter_key": counter_key, "rows_present": rows_present}


def row_counter_key(attempt: int) -> str:
    """Return the key that numbers an attempt's rows. Its latest value in a run's summary says which rows W&B has."""
    return f"_attempt_{attempt}"


def row_entry(values: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> Entry:
    """Return the entry for a row that is logged now."""
    entry: Entry = {"log": {_compat.WANDB_TIMESTAMP_KEY: time.time(), **values}}
    if step is not None:
        entry["step"] = step
    if commit is not None:
        entry["commit"] = commit
    return entry


def offline_folder(entry: Entry) -> str | None:
    """Return the run's folder if the entry opens an offline run."""
    folder: str | None = entry.get("open", {}).get("folder")
    return folder


def read(chunks: Iterable[bytes]) -> Iterator[Entry]:
    """Yield a history's entries, skipping any line that was cut short. Raises `SweepError` for a newer format."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            if not isinstance(entry, dict):
                continue
            if entry.get("version", VERSION) > VERSION:
                raise SweepError("This sweep's trials were run by a newer isosweep. Upgrade this one.")
            yield entry
