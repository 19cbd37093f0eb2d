"""Fills a corpus's folder in stages: clips, features, centroids and labels. Run again, it goes on where it stopped."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.files import atomic_write
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus import audio, kmeans
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE, INDEX_FILE, LABELS_FILE, SKIPPED_FILE, Clips
from isobatch.recipes.hubert.corpus.clip_table import make_clip_table
from isobatch.recipes.hubert.corpus.manifests import AudioSource
from isobatch.recipes.hubert.corpus.mfcc import mfcc
from isobatch.recipes.progress import parallel_map, with_progress

_SHARD_FRAMES = 100 * FRAME_RATE
"""The size of a shard, which is the run of clips that one thread works on and that is recorded as done."""
_TEACHER_THREADS = 4
"""The number of threads that run the teacher. They are few, because each holds a clip's activations."""
_UNREADABLE = -1
"""The first label of a clip whose audio cannot be read."""
_DONE = b"x"
"""A labelled shard's byte in the progress file."""


class Preparation:
    """Makes one corpus in `folder`. Each stage leaves files from which a later run sees what is done."""

    def __init__(self, sources: list[AudioSource], file_count: int, config: DataConfig, folder: Path) -> None:
        self._sources = sources
        self._file_count = file_count
        self._config = config
        self._folder = folder
        self._work_dir = folder / "work"
        self._clips = Clips(folder / "all.npy", (sources[0].root, sources[-1].root))

    def run(self) -> None:
        """Run the stages that are not yet done, and delete their temporary files."""
        if not (self._folder / INDEX_FILE).exists():
            self._work_dir.mkdir(exist_ok=True)
            if not self._clips.file.exists():
                table = make_clip_table(self._sources, self._file_count, self._config, self._folder)
                _save_array(self._clips.file, table)
            has_labels = self._sources[0].labels is not None
            centroids = None if has_labels else self._load_or_fit_centroids()
            self._label_clips(centroids)
            self._write_index(self._config.clusters if centroids is None else len(centroids))
        shutil.rmtree(self._work_dir, ignore_errors=True)
        self._clips.file.unlink(missing_ok=True)

    @cached_property
    def _feature_function(self) -> kmeans.FeatureFunction:
        """Return the function whose output is clustered. Read this before any thread starts."""
        if self._config.teacher is None:
            return mfcc
        return kmeans.teacher_function(Path(self._config.teacher).expanduser(), self._config.teacher_layer)

    def _load_or_fit_centroids(self) -> NDArray[np.float64]:
        file = self._folder / "centres.npy"
        if not file.exists():
            feature_files = self._write_features()
            default_clusters = 100 if self._config.teacher is None else 500
            clusters = self._config.clusters or default_clusters
            _save_array(file, kmeans.fit_centroids(feature_files, clusters, self._config.seed))
        centroids: NDArray[np.float64] = np.load(file)
        return centroids

    def _write_features(self) -> list[Path]:
        """Write the features of `fit_hours` of random training clips, and return their files, one for each shard."""
        rows = self._clips.rows
        training_clips = np.flatnonzero(rows["side"] == 0)
        shuffled = np.random.default_rng(self._config.seed).permutation(training_clips)
        frames_to_fit = self._config.fit_hours * 3600 * FRAME_RATE
        clip_count = np.searchsorted(np.cumsum(rows["frames"][shuffled]), frames_to_fit) + 1
        shards = self._split_into_shards(shuffled[:clip_count])
        files = [self._work_dir / f"{number}.npy" for number in range(len(shards))]
        compute_features = self._feature_function

        def write_shard(number: int) -> None:
            features = []
            for clip in shards[number]:
                samples = self._read_clip(clip)
                if samples is not None:
                    features.append(compute_features(samples))
            _save_array(files[number], np.concatenate(features) if features else np.empty(0))

        remaining = [number for number, file in enumerate(files) if not file.exists()]
        self._run_shards(write_shard, remaining, len(shards), "Computing features")
        return files

    def _label_clips(self, centroids: NDArray[np.float64] | None) -> None:
        """Write each frame's nearest centroid, and mark the clips that cannot be read to their end.

        With no centroids, the labels were given, and only the marking is done.
        """
        shards = self._split_into_shards(np.arange(len(self._clips.rows)))
        progress_path = self._work_dir / "labelled"
        progress = progress_path.read_bytes() if progress_path.exists() else b""
        compute_features = None if centroids is None else self._feature_function
        with (
            (self._folder / LABELS_FILE).open("r+b") as labels_file,
            progress_path.open("r+b" if progress else "wb") as progress_file,
        ):

            def label_shard(number: int) -> None:
                for clip in shards[number]:
                    samples = self._read_clip(clip)
                    if samples is None:
                        labels = np.array([_UNREADABLE], "<i2")
                    elif compute_features is None or centroids is None:
                        continue
                    else:
                        labels = kmeans.nearest_centroids(compute_features(samples), centroids)
                    offset = audio.BYTES_PER_LABEL * int(self._clips.rows[clip]["labels"])
                    os.pwrite(labels_file.fileno(), labels.tobytes(), offset)
                os.fsync(labels_file.fileno())
                os.pwrite(progress_file.fileno(), _DONE, number)

            remaining = [number for number in range(len(shards)) if progress[number : number + 1] != _DONE]
            title = "Checking audio" if centroids is None else "Labelling audio"
            self._run_shards(label_shard, remaining, len(shards), title)

    def _write_index(self, clusters: int | None) -> None:
        """Write each split's readable clips, the skipped files, and last the index, which marks the corpus as whole.

        With no number of clusters, the largest label decides it.
        """
        rows = self._clips.rows
        is_readable = np.ones(len(rows), bool)
        skipped = set((self._folder / SKIPPED_FILE).read_bytes().splitlines())
        training_counts = np.zeros(audio.MAX_CLUSTERS, np.int64)
        max_label = 1
        digest = hashlib.sha256()
        with (self._folder / LABELS_FILE).open("rb") as labels_file:
            for clip, row in enumerate(rows):
                labels = np.frombuffer(labels_file.read(audio.BYTES_PER_LABEL * int(row["frames"])), "<i2")
                if labels[0] == _UNREADABLE:
                    is_readable[clip] = False
                    skipped.add(os.fsencode(self._clips.name(clip)))
                    continue
                split = int(row["side"])
                counts = np.bincount(labels)
                if split == 0:
                    training_counts[: len(counts)] += counts
                max_label = max(max_label, len(counts) - 1)
                digest.update(b"%d %d " % (split, len(labels)) + labels.tobytes())
        skipped_names = sorted(skipped)
        self._write_splits(is_readable, skipped_names)
        index = {
            "counts": training_counts[: clusters or max_label + 1].tolist(),
            "skipped": len(skipped_names),
            "fingerprint": digest.hexdigest()[:16],
        }
        (self._work_dir / SKIPPED_FILE).write_bytes(b"".join(name + b"\n" for name in skipped_names))
        (self._work_dir / INDEX_FILE).write_text(json.dumps(index))
        for name in (SKIPPED_FILE, INDEX_FILE):
            (self._work_dir / name).replace(self._folder / name)

    def _write_splits(self, is_readable: NDArray[np.bool_], skipped_names: list[bytes]) -> None:
        rows = self._clips.rows
        for split, name in enumerate(audio.SPLITS):
            is_chosen = is_readable & (rows["side"] == split)
            if not is_chosen.any():
                listed = ", ".join(map(os.fsdecode, skipped_names[:20]))
                raise UsageError(f"No {name} audio could be read. Check data.root, or mend or remove these: {listed}")
            _save_array(self._folder / f"{name}.npy", rows[is_chosen])

    def _split_into_shards(self, clips: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        shard_of_clip = np.cumsum(self._clips.rows["frames"][clips]) // _SHARD_FRAMES
        shard_starts = np.flatnonzero(np.diff(shard_of_clip)) + 1
        return np.split(clips, shard_starts)

    def _read_clip(self, clip: int) -> NDArray[np.float32] | None:
        """Return a clip's samples, or None if they cannot be read."""
        try:
            return self._clips.samples(clip)
        except soundfile.SoundFileError:
            return None

    def _run_shards(self, function: Callable[[int], None], remaining: list[int], total: int, title: str) -> None:
        """Call the function with each remaining shard's number, in threads and under a progress bar."""
        max_threads = None if self._config.teacher is None else _TEACHER_THREADS
        results = parallel_map(function, remaining, max_threads)
        for _ in with_progress(results, title, total, done=total - len(remaining)):
            pass


def _save_array(path: Path, array: NDArray[Any]) -> None:
    """Write an array's file whole or not at all."""
    with atomic_write(path) as file:
        np.save(file, array)
