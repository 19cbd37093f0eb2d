"""Making a corpus's folder in stages: clips, features, centres, labels. Run again, it goes on where it stopped.

The first stage: from files to a table of clips, split into training and validation.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus import audio, kmeans
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE, INDEX, LABELS, SIDES, SKIPPED, Clips
from isobatch.recipes.hubert.corpus.manifests import AudioSource, LabelFile
from isobatch.recipes.progress import in_parallel, progress

_AT_ONCE = 100

Rows = list[tuple[str, int]]
_SHARD_FRAMES = 100 * FRAME_RATE
_TEACHER_THREADS = 4
"""Each holds a clip's activations."""
_UNREADABLE = -1


def list_clips(sources: list[AudioSource], count: int, config: DataConfig, folder: Path) -> NDArray[Any]:
    """Also writes the names, what was skipped, and labels that were given. `count` is the number of files."""
    pieces, offset = [np.empty(0, audio.CLIP)], 0
    with ExitStack() as stack:
        names, labels, skipped = (
            stack.enter_context((folder / name).open("wb")) for name in (audio.NAMES, audio.LABELS, audio.SKIPPED)
        )
        for side, name, seconds, ids in progress(_measured(sources, config), "Listing audio", count):
            if not seconds:
                skipped.write(os.fsencode(f"{name}\n"))
                continue
            frames = audio.frames_in(seconds) if ids is None else min(audio.frames_in(seconds), len(ids))
            place, cuts = (names.tell(), names.write(os.fsencode(name))), _cuts(frames, config)
            pieces.append(np.array([(*place, *cut, offset + cut[0], side) for cut in cuts], audio.CLIP))
            pieces = [np.concatenate(pieces)] if len(pieces) > 10_000 else pieces
            labels.write(b"" if ids is None else ids[:frames].tobytes())
            offset += frames
        labels.truncate(2 * offset)
        for file in (names, labels, skipped):
            file.flush()
            os.fsync(file.fileno())
    clips = np.concatenate(pieces)
    return _split(clips, config, sources[0]) if not clips["side"].any() else clips


def _measured(sources: list[AudioSource], config: DataConfig) -> Iterator[tuple[int, str, float, Any]]:
    per_frame = 0  # validation labels at another rate than training's are of another iteration
    for side, source in enumerate(sources):
        labels = None if source.labels is None else LabelFile(source, config.clusters, per_frame)
        batches = iter(partial(_next_rows, source.files()), [])
        for rows, seconds in in_parallel(partial(_durations, source.root, config.min_seconds), batches):
            found = [None] * len(rows) if labels is None else labels.take(rows, seconds)
            yield from ((side, row[0], time, ids) for row, time, ids in zip(rows, seconds, found, strict=True))
        if labels is not None:
            labels.close()
            per_frame = labels.per_frame


def _next_rows(files: Iterator[tuple[str, int]]) -> Rows:
    return list(islice(files, _AT_ONCE))


def _durations(root: Path, least: float, rows: Rows) -> tuple[Rows, list[float]]:
    """0 for a file that is to be skipped."""
    return rows, [seconds * (seconds >= least) for seconds in (audio.seconds_of(root / name) for name, _ in rows)]


def _cuts(frames: int, config: DataConfig) -> list[tuple[int, int]]:
    """(start, frames). A file of twice `max_seconds` or more becomes several clips, so that its share stays its own."""
    count = max(1, frames // int(config.max_seconds * audio.FRAME_RATE))
    return [(start, end - start) for start, end in pairwise(frames * part // count for part in range(count + 1))]


def _split(clips: NDArray[Any], config: DataConfig, source: AudioSource) -> NDArray[Any]:
    """Whole files go to one side or the other. A corpus of one long file is split by clip."""
    files, groups = np.unique(clips["name"], return_inverse=True)
    groups, count = (groups, len(files)) if len(files) > 1 else (np.arange(len(clips)), len(clips))
    if not count and source.manifest is not None:
        raise UsageError(
            f"No file of {source.manifest} is readable audio of {config.min_seconds:g} s or more. The first was looked "
            f"for at {source.root / next(source.files())[0]}. Check data.root: null uses the manifest's first line."
        )
    if count < 2:
        raise UsageError(
            f"{source.manifest or source.root} gives {count} readable clip(s) of {config.min_seconds:g} s or more, "
            "but training and validation need one each. Add audio, or lower data.min_seconds."
        )
    held_out = min(max(1, round(count * config.validation_fraction)), count - 1)
    clips["side"] = np.isin(groups, np.random.default_rng(config.seed).permutation(count)[:held_out])
    return clips


class Preparation:
    def __init__(self, sources: list[AudioSource], count: int, config: DataConfig, folder: Path) -> None:
        self._sources, self._count, self._config, self._folder = sources, count, config, folder
        self._work = folder / "work"
        self._clips = Clips(folder / "all.npy", (sources[0].root, sources[-1].root))
        self._has_labels = sources[0].labels is not None
        self._threads = None if config.teacher is None else _TEACHER_THREADS

    def run(self) -> None:
        if not (self._folder / INDEX).exists():
            self._work.mkdir(exist_ok=True)
            if not self._clips.file.exists():
                _save(self._clips.file, list_clips(self._sources, self._count, self._config, self._folder))
            centres = None if self._has_labels else self._centres()
            self._label(centres)
            self._conclude(self._config.clusters if centres is None else len(centres))
        shutil.rmtree(self._work, ignore_errors=True)
        self._clips.file.unlink(missing_ok=True)

    @cached_property
    def _features(self) -> kmeans.Features:
        teacher, layer = self._config.teacher, self._config.teacher_layer
        return kmeans.first_iteration() if teacher is None else kmeans.of_teacher(Path(teacher).expanduser(), layer)

    def _centres(self) -> NDArray[np.float64]:
        config, rows, file = self._config, self._clips.rows, self._folder / "centres.npy"
        if not file.exists():
            order = np.random.default_rng(config.seed).permutation(np.flatnonzero(rows["side"] == 0))
            enough = np.searchsorted(np.cumsum(rows["frames"][order]), config.fit_hours * 3600 * FRAME_RATE) + 1
            shards = {self._work / f"{n}.npy": clips for n, clips in enumerate(self._shards(order[:enough]))}
            compute = self._features

            def write(shard: Path) -> None:
                found = [compute(samples) for samples in map(self._samples, shards[shard]) if samples is not None]
                _save(shard, np.concatenate(found) if found else np.empty(0))

            self._each(write, [shard for shard in shards if not shard.exists()], len(shards), "Computing features")
            clusters = config.clusters or (100 if config.teacher is None else 500)
            _save(file, kmeans.fit_centroids(list(shards), clusters, config.seed))
        centres: NDArray[np.float64] = np.load(file)
        return centres

    def _label(self, centres: NDArray[np.float64] | None) -> None:
        """With labels that were given, this only finds the audio that cannot be read to its end."""
        shards, marks = self._shards(np.arange(len(self._clips.rows))), self._work / "labelled"
        done = marks.read_bytes() if marks.exists() else b""
        compute = None if centres is None else self._features
        with (self._folder / LABELS).open("r+b") as labels, marks.open("r+b" if done else "wb") as marked:

            def write(number: int) -> None:
                for index in shards[number]:
                    if (samples := self._samples(index)) is None:
                        ids = np.array([_UNREADABLE], "<i2")
                    elif compute is None or centres is None:
                        continue
                    else:
                        ids = kmeans.nearest(compute(samples), centres)
                    os.pwrite(labels.fileno(), ids.tobytes(), 2 * int(self._clips.rows[index]["labels"]))
                os.fsync(labels.fileno())
                os.pwrite(marked.fileno(), b"x", number)

            due = [number for number in range(len(shards)) if done[number : number + 1] != b"x"]
            self._each(write, due, len(shards), "Checking audio" if centres is None else "Labelling audio")

    def _conclude(self, clusters: int | None) -> None:
        rows, counts, digest, most = self._clips.rows, np.zeros(2**15, np.int64), hashlib.sha256(), 1
        is_kept, skipped = np.ones(len(rows), bool), (self._folder / SKIPPED).read_bytes().splitlines()
        with (self._folder / LABELS).open("rb") as labels:
            for index in range(len(rows)):
                ids = np.frombuffer(labels.read(2 * int(rows[index]["frames"])), "<i2")
                if ids[0] == _UNREADABLE:
                    is_kept[index] = False
                    skipped.append(os.fsencode(self._clips.name(index)))
                    continue
                found, side = np.bincount(ids), int(rows[index]["side"])
                counts[: len(found)] += found * (side == 0)
                most = max(most, len(found) - 1)
                digest.update(b"%d %d " % (side, len(ids)) + ids.tobytes())
        skipped = sorted(set(skipped))
        for side, name in enumerate(SIDES):
            if not (chosen := is_kept & (rows["side"] == side)).any():
                listed = ", ".join(map(os.fsdecode, skipped[:20]))
                raise UsageError(f"No {name} audio could be read. Check data.root, or mend or remove these: {listed}")
            _save(self._folder / f"{name}.npy", rows[chosen])
        (self._work / SKIPPED).write_bytes(b"".join(name + b"\n" for name in skipped))
        facts = {"counts": counts[: clusters or most + 1].tolist(), "skipped": len(skipped)}
        (self._work / INDEX).write_text(json.dumps({**facts, "fingerprint": digest.hexdigest()[:16]}))
        for name in (SKIPPED, INDEX):
            (self._work / name).replace(self._folder / name)

    def _shards(self, clips: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        numbers = np.cumsum(self._clips.rows["frames"][clips]) // _SHARD_FRAMES
        return np.split(clips, np.flatnonzero(np.diff(numbers)) + 1)

    def _samples(self, index: int) -> NDArray[np.float32] | None:
        try:
            return self._clips.samples(index)
        except soundfile.SoundFileError:
            return None

    def _each(self, work: Any, due: list[Any], total: int, label: str) -> None:
        for _ in progress(in_parallel(work, due, self._threads), label, total, done=total - len(due)):
            pass


def _save(path: Path, array: NDArray[Any]) -> None:
    """Whole or not at all."""
    draft = path.with_suffix(".part")
    with draft.open("wb") as file:
        np.save(file, array)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
