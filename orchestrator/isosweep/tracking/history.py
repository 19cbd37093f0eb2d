"""Our own record of what an attempt gives to W&B, from which `sweep sync` delivers whatever did not arrive.

It is lines of JSON, each with one of these keys: version, open, config, define, log, summary, tags.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from isosweep.errors import SweepError
from isosweep.protocol.records import MAX_LOG_BYTES
from isosweep.script.wandb_steps import STEP_KEY

VERSION = 1
FILE = "history"
PREVIOUS_FILE = "previous-history"
"""Beside it: the end of the previous attempt's."""


def row_counter_key(attempt: int) -> str:
    """The key that numbers an attempt's rows. W&B keeps its latest value in the summary, and so says what it has."""
    return f"_attempt_{attempt}"


class History:
    """With no folder, nothing is kept. Nor is anything past the size that the controller takes."""

    def __init__(self, folder: Path | None, attempt: int) -> None:
        self._file = None if folder is None else (folder / FILE).open("ab", buffering=0)
        self._previous = None if folder is None else folder / PREVIOUS_FILE
        self._attempt, self._rows, self._size = attempt, 0, 0
        self.add(version=VERSION)

    def add(self, **entry: Any) -> None:
        if self._file is None:
            return
        line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
        self._size += len(line)
        if self._size <= MAX_LOG_BYTES["history"]:
            with suppress(OSError):
                self._file.write(line)

    def log(self, values: Mapping[str, Any], **place: int | None) -> dict[str, int]:
        """Returns what to log beside them. `place` is W&B's `step` and `commit`."""
        self._rows += 1
        given = {name: value for name, value in place.items() if value is not None}
        mark = {row_counter_key(self._attempt): self._rows} | ({STEP_KEY: given["step"]} if "step" in given else {})
        self.add(log={"_timestamp": time.time(), **values, **mark}, **given)
        return mark

    def missing_rows(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of `add_missing_rows` for the previous attempt, once, given the run's summary.

        They are empty where only `sweep sync` can mend the run: that attempt was offline, or too many rows are missing.
        """
        if self._previous is None or not self._previous.exists():
            return {}
        entries, mark = list(read([self._previous.read_bytes()])), row_counter_key(self._attempt - 1)
        self._previous.unlink()
        present = int(summary.get(mark) or 0)
        numbers = [entry["log"].get(mark, 0) for entry in entries if "log" in entry]
        was_offline = any(entry.get("open", {}).get("folder") for entry in entries)
        if was_offline or present + 1 not in numbers:
            return {}
        return {"entries": entries, "mark": mark, "present": present}


def read(chunks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """A line that was cut short is passed over."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            with suppress(ValueError):
                if isinstance(entry := json.loads(line), dict):
                    if entry.get("version", VERSION) > VERSION:
                        raise SweepError("This sweep's trials were run by a newer isosweep. Upgrade this one.")
                    yield entry
