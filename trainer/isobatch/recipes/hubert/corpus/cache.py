"""Finds a prepared corpus in the cache, or has it made there once, however many processes ask at the same moment."""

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
from isobatch.recipes.hubert.corpus import audio, synthetic
from isobatch.recipes.hubert.corpus.manifests import AudioSource, find_sources
from isobatch.recipes.hubert.corpus.prepare import Preparation
from isobatch.recipes.progress import with_progress

log = logging.getLogger("isobatch")

_KEY_FIELDS = {"teacher_layer", "validation_fraction", "seed", "clusters", "fit_hours", "min_seconds", "max_seconds"}
"""The fields of `DataConfig` that go into a folder's name. The files that other fields name go in by their content."""
_SAMPLED_BYTES = 4096
_SHA256_HEX_LENGTH = 64
_REMINDER_SECONDS = 120
_MAX_SKIPPED_SHOWN = 5


def load_corpus(config: DataConfig) -> audio.Corpus:
    """Return the corpus that the config describes, preparing it first unless it is cached."""
    cache_dir = _cache_dir(config)
    root = None if config.root is None else Path(config.root).expanduser()
    if root is None and config.manifest is None:
        log.warning(
            "This audio is synthetic, not speech. For real audio, set data.root to a folder of WAV or FLAC files."
        )
        root = make_folder_once(cache_dir / "synthetic-v1", synthetic.write_synthetic_corpus, "the synthetic corpus")
    sources = find_sources(config, root)
    content_digest, file_count = _cached_content_digest(sources, config, cache_dir)
    key_text = json.dumps([content_digest, config.model_dump(include=_KEY_FIELDS)])
    key = hashlib.sha256(key_text.encode()).hexdigest()[:16]

    def prepare(partial_folder: Path) -> None:
        Preparation(sources, file_count, config, partial_folder).run()
        torch.cuda.empty_cache()

    folder = make_folder_once(cache_dir / f"labels-v{audio.FORMAT_VERSION}-{key}", prepare, "the labels")
    corpus = audio.Corpus(folder, (sources[0].root, sources[-1].root))
    if corpus.skipped:
        _warn_of_skipped_files(corpus, config)
    return corpus


def make_folder_once(folder: Path, fill: Callable[[Path], None], description: str) -> Path:
    """Return `folder`, which `fill` makes unless it exists. It appears whole or not at all.

    Other processes wait meanwhile. If `fill` fails or is killed, the next call gets what it had written.
    """
    if folder.is_dir():
        return folder
    lock = FileLock(f"{folder}.lock")
    partial_folder = Path(f"{folder}.draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _acquire(lock, description)
        if not folder.is_dir():
            partial_folder.mkdir(exist_ok=True)
            fill(partial_folder)
            partial_folder.rename(folder)
    except OSError as error:
        raise UsageError(
            f"Cannot keep {description} in {folder.parent}: {error.strerror}. Make room, or set data.cache."
        ) from None
    finally:
        lock.release()
    return folder


def _acquire(lock: FileLock, description: str) -> None:
    """Wait for the lock, and keep saying so, since a trial that is silent for long is taken to have hung."""
    timeout = 0
    while not lock.is_locked:
        try:
            lock.acquire(timeout)
        except Timeout:
            log.info("Waiting for another process, which is making %s.", description)
            timeout = _REMINDER_SECONDS


def _cache_dir(config: DataConfig) -> Path:
    chosen = config.cache or os.environ.get("ISOBATCH_CACHE") or platformdirs.user_cache_dir("isobatch")
    return Path(chosen).expanduser()


def _warn_of_skipped_files(corpus: audio.Corpus, config: DataConfig) -> None:
    skipped_file = corpus.folder / audio.SKIPPED_FILE
    with skipped_file.open("rb") as file:
        listed = ", ".join(os.fsdecode(line.rstrip(b"\n")) for line in islice(file, _MAX_SKIPPED_SHOWN))
    if corpus.skipped > _MAX_SKIPPED_SHOWN:
        listed += f" and more, listed in {skipped_file}"
    reason = f"missing, unreadable, empty or under {config.min_seconds:g} s"
    log.warning("Skipped audio that is %s, in %d file(s): %s", reason, corpus.skipped, listed)


def _cached_content_digest(sources: list[AudioSource], config: DataConfig, cache_dir: Path) -> tuple[str, int]:
    """Return a digest of the inputs that is the same for a copy of them anywhere, and the number of audio files.

    Making it reads a little of each file, so it is remembered for as long as their paths, sizes and dates stay.
    """
    label_inputs = [source.labels for source in sources if source.labels]
    if config.teacher is not None:
        label_inputs.append(Path(config.teacher).expanduser())
    stat_digest, file_count = _stat_digest(sources, label_inputs)
    if not file_count:
        if sources[0].manifest:
            raise UsageError(f"{sources[0].manifest} lists no file.")
        raise UsageError(
            f"data.root is {str(sources[0].root)!r}, which holds no .wav or .flac file. Convert other formats first."
        )
    digest_file = cache_dir / "stamps" / stat_digest
    with suppress(OSError):
        remembered = digest_file.read_text()
        if len(remembered) == _SHA256_HEX_LENGTH:
            return remembered, file_count
    content_digest = _content_digest(sources, label_inputs, file_count)
    with suppress(OSError):  # A shared cache may be read-only.
        digest_file.parent.mkdir(parents=True, exist_ok=True)
        digest_file.write_text(content_digest)
    return content_digest, file_count


def _stat_digest(sources: list[AudioSource], label_inputs: list[Path]) -> tuple[str, int]:
    """Return a digest of the inputs' paths, sizes and dates, and the number of audio files."""
    roots = [str(source.root.resolve()) for source in sources]
    digest = hashlib.sha256(json.dumps(roots).encode())
    file_count = 0
    for split, name, path in _audio_files(sources):
        digest.update(json.dumps([split, name, _size_and_date(path)]).encode())
        file_count += 1
    label_stats = [[str(path.resolve()), _size_and_date(path)] for path in label_inputs]
    digest.update(json.dumps(label_stats).encode())
    return digest.hexdigest(), file_count


def _content_digest(sources: list[AudioSource], label_inputs: list[Path], file_count: int) -> str:
    """Return a digest of each audio file's name and some of its bytes, and of the label and teacher files whole."""
    digest = hashlib.sha256()
    for split, name, path in with_progress(_audio_files(sources), "Looking at files", file_count):
        digest.update(json.dumps([split, name]).encode() + _sampled_bytes(path))
    for path in label_inputs:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Each agent needs a copy of it.") from None
    return digest.hexdigest()


def _audio_files(sources: list[AudioSource]) -> Iterator[tuple[int, str, Path]]:
    """Yield each file's split, name and path."""
    for split, source in enumerate(sources):
        for file in source.files():
            yield split, file.name, source.root / file.name


def _size_and_date(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _sampled_bytes(path: Path) -> bytes:
    """Return a file's size, its start, where FLAC has a checksum of the whole, and a stretch from its middle."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            start = os.pread(file.fileno(), _SAMPLED_BYTES, 0)
            middle = os.pread(file.fileno(), _SAMPLED_BYTES, size // 2)
    except OSError:
        return b"unreadable"
    return b"%d " % size + start + middle
