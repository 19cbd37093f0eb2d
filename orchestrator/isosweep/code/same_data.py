"""Reads the files under a sweep's `same_data`, and says how they differ from another machine's.

Every byte counts. A file's digest is cached with its size and times, so each machine reads it only once.
"""

import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from isobatch.units import format_bytes
from isosweep.errors import InputError
from isosweep.files import atomic_write
from isosweep.protocol.records import MAX_DATA_ENTRIES, DataDigests
from isosweep.sweepfile.command import expanded

_IGNORED_NAMES = {".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store", "Thumbs.db"}
_SLOW_BYTES = 2**30
_SAVE_SECONDS = 30
"""How much of a long read a machine loses if it is pre-empted."""
_MAX_NAMES_SHOWN = 5

_Name = tuple[str, ...]
"""A path as the sweep file gives it, followed by the parts of a path below that."""


class MissingDataError(InputError):
    """A path under `same_data` cannot be read on this machine."""


class LocalData:
    """Holds the digest of each file under those paths. A relative one is taken from `folder`.

    `on_note` is told before a long read. Raises `MissingDataError` if a path cannot be read.
    """

    def __init__(self, paths: Sequence[str], folder: Path, state_dir: Path, on_note: Callable[[str], None]) -> None:
        self._digests: dict[_Name, str] = {}
        for written in paths:
            try:
                root = folder / Path(expanded(written)).expanduser()
                for parts, digest in _read_digests(root, state_dir / "data-digests", on_note).items():
                    self._digests[(written, *parts)] = digest
            except OSError as error:
                raise MissingDataError(f"same_data: cannot read {error.filename}: {error.strerror}.") from None
            except InputError as error:
                raise MissingDataError(f"same_data: {error}") from None

    def summary(self, source: str) -> DataDigests:
        """Return the digests to send: those of files, or if these are many, those of the folders that hold them."""
        depth = max(map(len, self._digests), default=1)
        while len({name[:depth] for name in self._digests}) > MAX_DATA_ENTRIES:
            depth -= 1
        return DataDigests(source=source, depth=depth, entries=self._entries(depth))

    def difference(self, reference: DataDigests) -> str | None:
        """Return a sentence that names what differs from the reference, or None if nothing does."""
        own = self._entries(reference.depth)
        expected = reference.entries
        names_by_problem = {
            "is missing": expected.keys() - own.keys(),
            "has other contents": {name for name in own.keys() & expected.keys() if own[name] != expected[name]},
            "is extra": own.keys() - expected.keys(),
        }
        problems = [f"{_abridged(sorted(names))} {problem}" for problem, names in names_by_problem.items() if names]
        return f"the data here differs from that of {reference.source}: {'; '.join(problems)}." if problems else None

    def _entries(self, depth: int) -> dict[str, str]:
        """Return one digest for all the files whose names agree as far as `depth`."""
        groups: dict[_Name, list[tuple[_Name, str]]] = defaultdict(list)
        for name, digest in sorted(self._digests.items()):
            groups[name[:depth]].append((name[depth:], digest))
        entries = {}
        for name, members in groups.items():
            printable = str(Path(*name)).encode(errors="backslashreplace").decode()
            entries[printable] = hashlib.sha256(json.dumps(members).encode()).hexdigest()[:32]
        return entries


def _read_digests(root: Path, cache_dir: Path, on_note: Callable[[str], None]) -> dict[_Name, str]:
    """Return the SHA-256 of each file under `root`, by the parts of its path from there."""
    cache_file = cache_dir / f"{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:16]}.json"
    cached: dict[str, str] = {}
    with suppress(OSError, ValueError):
        cached = json.loads(cache_file.read_bytes())

    files = dict(_list_files(root))
    keys = {
        file: f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {file.relative_to(root)}"
        for file, status in files.items()
    }
    digests = {key: cached[key] for key in keys.values() if key in cached}
    unread = [file for file, key in keys.items() if key not in digests]
    unread_bytes = sum(files[file].st_size for file in unread)
    if unread_bytes > _SLOW_BYTES:
        on_note(f"Reading {format_bytes(unread_bytes)} of {root}, once, to compare it with the other machines'.")

    saved_at = time.monotonic()
    for file in unread:
        with file.open("rb") as stream:
            digests[keys[file]] = hashlib.file_digest(stream, "sha256").hexdigest()
        if file is unread[-1] or time.monotonic() - saved_at > _SAVE_SECONDS:
            _save_cache(cache_file, digests)
            saved_at = time.monotonic()
    return {file.relative_to(root).parts: digests[key] for file, key in keys.items()}


def _save_cache(cache_file: Path, digests: dict[str, str]) -> None:
    with suppress(OSError):
        cache_file.parent.mkdir(exist_ok=True)
        with atomic_write(cache_file) as stream:
            stream.write(json.dumps(digests).encode())


def _list_files(path: Path, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the files at or under the path, with their status. Links are followed, but not in a circle."""
    status = path.stat()
    if path.is_file():
        yield path, status
    elif path.is_dir() and status.st_ino not in ancestors:
        for child in path.iterdir():
            if child.name not in _IGNORED_NAMES and not child.name.startswith("._") and child.exists():
                yield from _list_files(child, (*ancestors, status.st_ino))


def _abridged(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
