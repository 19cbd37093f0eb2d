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

VERSION = 1
FILE = "history"


def mark_of(attempt: int) -> str:
    """The key that numbers an attempt's rows. W&B keeps its latest value in the summary, and so says what it has."""
    return f"_attempt_{attempt}"


class History:
    """With no folder, nothing is kept."""

    def __init__(self, folder: Path | None, attempt: int) -> None:
        self._file = None if folder is None else (folder / FILE).open("ab", buffering=0)
        self._mark, self._rows = mark_of(attempt), 0
        self.add(version=VERSION)

    def add(self, **entry: Any) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")

    def log(self, values: Mapping[str, Any], **place: int | None) -> dict[str, int]:
        """Returns what to log beside them. `place` is W&B's `step` and `commit`."""
        self._rows += 1
        mark, given = {self._mark: self._rows}, {name: value for name, value in place.items() if value is not None}
        self.add(log={"_timestamp": time.time(), **values, **mark}, **given)
        return mark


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
