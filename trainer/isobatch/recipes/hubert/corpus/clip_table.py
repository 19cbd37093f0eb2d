"""Turns files into a table of clips, split into training and validation. This is the first stage of preparing."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus import audio
from isobatch.recipes.hubert.corpus.label_files import LabelReader
from isobatch.recipes.hubert.corpus.manifests import AudioFile, AudioSource
from isobatch.recipes.progress import parallel_map, with_progress

_FILES_PER_CHUNK = 100
_MAX_UNJOINED_TABLES = 10_000
"""How many files' small tables of clips are collected before they are joined, which bounds the memory."""


class _MeasuredFile(NamedTuple):
    """Holds a file's length, and the labels that came with it."""

    split: int
    name: str
    seconds: float
    """The file's length in seconds, or 0 if it is to be skipped."""
    labels: NDArray[np.int16] | None


def make_clip_table(sources: list[AudioSource], file_count: int, config: DataConfig, folder: Path) -> NDArray[Any]:
    """Return the table of all clips, and write the names, the skipped files and any given labels into `folder`.

    Where no labels were given, their file gets its full size, for a later stage to fill.
    """
    tables = [np.empty(0, audio.CLIP_DTYPE)]
    total_frames = 0
    with (
        (folder / audio.NAMES_FILE).open("wb") as names_file,
        (folder / audio.LABELS_FILE).open("wb") as labels_file,
        (folder / audio.SKIPPED_FILE).open("wb") as skipped_file,
    ):
        for file in with_progress(_measure_files(sources, config), "Listing audio", file_count):
            if not file.seconds:
                skipped_file.write(os.fsencode(f"{file.name}\n"))
                continue
            frames = audio.frames_in(file.seconds)
            if file.labels is not None:
                frames = min(frames, len(file.labels))
                labels_file.write(file.labels[:frames].tobytes())
            name_offset = names_file.tell()
            name_size = names_file.write(os.fsencode(file.name))
            rows = [
                (name_offset, name_size, start, end - start, total_frames + start, file.split)
                for start, end in _clip_bounds(frames, config)
            ]
            tables.append(np.array(rows, audio.CLIP_DTYPE))
            if len(tables) > _MAX_UNJOINED_TABLES:
                tables = [np.concatenate(tables)]
            total_frames += frames
        labels_file.truncate(audio.BYTES_PER_LABEL * total_frames)
        for output in (names_file, labels_file, skipped_file):
            output.flush()
            os.fsync(output.fileno())
    clips = np.concatenate(tables)
    if not clips["side"].any():
        _hold_out_validation(clips, config, sources[0])
    return clips


def _measure_files(sources: list[AudioSource], config: DataConfig) -> Iterator[_MeasuredFile]:
    """Yield every file in order. Their headers are read in threads."""
    # The training labels set the rate for both, since validation labels at another rate are of another iteration.
    labels_per_frame = 0
    for split, source in enumerate(sources):
        reader = None if source.labels is None else LabelReader(source, config.clusters, labels_per_frame)
        measure = partial(_with_durations, source.root, config.min_seconds)
        for files, durations in parallel_map(measure, _chunks(source.files())):
            chunk_labels = [None] * len(files) if reader is None else reader.read(files, durations)
            for file, seconds, labels in zip(files, durations, chunk_labels, strict=True):
                yield _MeasuredFile(split, file.name, seconds, labels)
        if reader is not None:
            reader.check_end()
            labels_per_frame = reader.labels_per_frame


def _chunks(files: Iterator[AudioFile]) -> Iterator[list[AudioFile]]:
    while chunk := list(islice(files, _FILES_PER_CHUNK)):
        yield chunk


def _with_durations(root: Path, min_seconds: float, files: list[AudioFile]) -> tuple[list[AudioFile], list[float]]:
    """Return the files with their lengths in seconds, which are 0 for those that are to be skipped."""
    durations = []
    for file in files:
        seconds = audio.duration(root / file.name)
        durations.append(seconds if seconds >= min_seconds else 0.0)
    return files, durations


def _clip_bounds(frames: int, config: DataConfig) -> list[tuple[int, int]]:
    """Return the start and end of each of a file's clips.

    A file of twice `max_seconds` or more becomes several clips, so that it is drawn as often as its length deserves.
    """
    count = max(1, frames // int(config.max_seconds * audio.FRAME_RATE))
    edges = [frames * index // count for index in range(count + 1)]
    return list(pairwise(edges))


def _hold_out_validation(clips: NDArray[Any], config: DataConfig, source: AudioSource) -> None:
    """Move whole files to the validation split, in place. A corpus of one long file is split by clip."""
    files, group_of_clip = np.unique(clips["name"], return_inverse=True)
    group_count = len(files)
    if group_count <= 1:
        group_of_clip = np.arange(len(clips))
        group_count = len(clips)
    if not group_count and source.manifest is not None:
        first_path = source.root / next(source.files()).name
        raise UsageError(
            f"No file of {source.manifest} is readable audio of {config.min_seconds:g} s or more. The first was looked "
            f"for at {first_path}. Check data.root: null uses the folder that the manifest names."
        )
    if group_count < 2:
        raise UsageError(
            f"{source.manifest or source.root} gives {group_count} readable clip(s) of {config.min_seconds:g} s or "
            "more, but training and validation need one each. Add audio, or lower data.min_seconds."
        )
    held_out_count = min(max(1, round(group_count * config.validation_fraction)), group_count - 1)
    held_out = np.random.default_rng(config.seed).permutation(group_count)[:held_out_count]
    clips["side"] = np.isin(group_of_clip, held_out)
