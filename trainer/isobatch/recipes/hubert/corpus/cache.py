"""Finding a corpus in the cache, or preparing it there.

Folders that are made once, however many processes ask for them at the same moment.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock, Timeout

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus import audio, datasets, manifests
from isobatch.recipes.hubert.corpus.manifests import AudioSource
from isobatch.recipes.hubert.corpus.prepare import Preparation
from isobatch.recipes.progress import progress

log = logging.getLogger("isobatch")

_REMINDER_SECONDS = 120
_SETTINGS = {"teacher_layer", "validation_fraction", "seed", "clusters", "fit_hours", "min_seconds", "max_seconds"}
_SAMPLED_BYTES = 4096


def cache_root(chosen: str | None) -> Path:
    return Path(chosen or os.environ.get("ISOBATCH_CACHE") or platformdirs.user_cache_dir("isobatch")).expanduser()


def made_once(folder: Path, make: Callable[[Path], None], what: str) -> Path:
    """`folder`, filled by `make` unless it exists. It appears whole or not at all.

    If `make` fails or is killed, the next gets what it had written.
    """
    if folder.is_dir():
        return folder
    lock, draft = FileLock(f"{folder}.lock"), Path(f"{folder}.draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _acquire(lock, what)
        if not folder.is_dir():
            draft.mkdir(exist_ok=True)
            make(draft)
            draft.rename(folder)
    except OSError as error:
        raise UsageError(
            f"Cannot keep {what} in {folder.parent}: {error.strerror}. Make room, or set data.cache."
        ) from None
    finally:
        lock.release()
    return folder


def _acquire(lock: FileLock, what: str) -> None:
    """It keeps saying that it waits, since a trial that is silent for long is taken to have hung."""
    seconds = 0
    while not lock.is_locked:
        try:
            lock.acquire(seconds)
        except Timeout:
            log.info("Waiting for another process, which is making %s.", what)
            seconds = _REMINDER_SECONDS


def load_corpus(config: DataConfig) -> audio.Corpus:
    cache, root = cache_root(config.cache), None if config.root is None else Path(config.root).expanduser()
    if root is None and config.manifest is None:
        log.warning(
            "This audio is synthetic, not speech. For real audio, set data.root to a folder of WAV or FLAC files."
        )
        root = made_once(cache / "synthetic-v1", datasets.write_corpus, "the synthetic corpus")
    found = manifests.find(config, root)
    contents, count = _contents(found, config, cache)
    key = hashlib.sha256(json.dumps([contents, config.model_dump(include=_SETTINGS)]).encode()).hexdigest()[:16]

    def prepare(draft: Path) -> None:
        Preparation(found, count, config, draft).run()
        torch.cuda.empty_cache()

    folder = made_once(cache / f"labels-v{audio.FORMAT}-{key}", prepare, "the labels")
    corpus = audio.Corpus(folder, (found[0].root, found[-1].root))
    if corpus.skipped:
        with (folder / audio.SKIPPED).open("rb") as file:
            listed = ", ".join(os.fsdecode(line.rstrip(b"\n")) for line in islice(file, 5))
        listed += f" and more, listed in {folder / audio.SKIPPED}" if corpus.skipped > 5 else ""
        why = f"missing, unreadable, empty or under {config.min_seconds:g} s"
        log.warning("Skipped audio that is %s, in %d file(s): %s", why, corpus.skipped, listed)
    return corpus


def _contents(found: list[AudioSource], config: DataConfig, cache: Path) -> tuple[str, int]:
    """A digest of the inputs that is the same for a copy of them anywhere, and the number of audio files.

    It reads a little of each file, so it is remembered for as long as their places, sizes and dates stay.
    """
    others = [source.labels for source in found if source.labels]
    others += [] if config.teacher is None else [Path(config.teacher).expanduser()]
    stamp, count = hashlib.sha256(json.dumps([str(source.root.resolve()) for source in found]).encode()), 0
    for side, name, path in _audio(found):
        stamp.update(json.dumps([side, name, _status(path)]).encode())
        count += 1
    if not count:
        what = "lists no file" if found[0].manifest else "holds no .wav or .flac file. Convert other formats first"
        raise UsageError(f"{found[0].manifest or f'data.root is {str(found[0].root)!r}, which'} {what}.")
    stamp.update(json.dumps([[str(path.resolve()), _status(path)] for path in others]).encode())
    remembered = cache / "stamps" / stamp.hexdigest()
    with suppress(OSError):
        if len(known := remembered.read_text()) == 64:
            return known, count
    digest = hashlib.sha256()
    for side, name, path in progress(_audio(found), "Looking at files", count):
        digest.update(json.dumps([side, name]).encode() + _sample(path))
    for path in others:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Each agent needs a copy of it.") from None
    with suppress(OSError):  # a shared cache may be read-only
        remembered.parent.mkdir(parents=True, exist_ok=True)
        remembered.write_text(digest.hexdigest())
    return digest.hexdigest(), count


def _audio(found: list[AudioSource]) -> Iterator[tuple[int, str, Path]]:
    return ((side, name, source.root / name) for side, source in enumerate(found) for name, _ in source.files())


def _status(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None


def _sample(path: Path) -> bytes:
    """Its size, its start, where FLAC has a checksum of the whole, and its middle."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return b"%d " % size + b"".join(os.pread(file.fileno(), _SAMPLED_BYTES, at) for at in (0, size // 2))
    return b"unreadable"
