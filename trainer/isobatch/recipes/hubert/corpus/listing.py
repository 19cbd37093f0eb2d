"""The first stage: from files to a table of clips, split into training and validation."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus import audio, tables
from isobatch.recipes.hubert.corpus.imported import LabelFile
from isobatch.recipes.hubert.corpus.sources import Source
from isobatch.recipes.progress import in_parallel, progress

_AT_ONCE = 100

Rows = list[tuple[str, int]]


def list_clips(sources: list[Source], count: int, config: DataConfig, folder: Path) -> NDArray[Any]:
    """Also writes the names, what was skipped, and labels that were given. `count` is the number of files."""
    pieces, offset = [np.empty(0, tables.CLIP)], 0
    with ExitStack() as stack:
        names, labels, skipped = (
            stack.enter_context((folder / name).open("wb")) for name in (tables.NAMES, tables.LABELS, tables.SKIPPED)
        )
        for side, name, seconds, ids in progress(_measured(sources, config), "Listing audio", count):
            if not seconds:
                skipped.write(os.fsencode(f"{name}\n"))
                continue
            frames = audio.frames_in(seconds) if ids is None else min(audio.frames_in(seconds), len(ids))
            place, cuts = (names.tell(), names.write(os.fsencode(name))), _cuts(frames, config)
            pieces.append(np.array([(*place, *cut, offset + cut[0], side) for cut in cuts], tables.CLIP))
            pieces = [np.concatenate(pieces)] if len(pieces) > 10_000 else pieces
            labels.write(b"" if ids is None else ids[:frames].tobytes())
            offset += frames
        labels.truncate(2 * offset)
        for file in (names, labels, skipped):
            file.flush()
            os.fsync(file.fileno())
    clips = np.concatenate(pieces)
    return _split(clips, config, sources[0]) if not clips["side"].any() else clips


def _measured(sources: list[Source], config: DataConfig) -> Iterator[tuple[int, str, float, Any]]:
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


def _split(clips: NDArray[Any], config: DataConfig, source: Source) -> NDArray[Any]:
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
