"""A folder of audio as labelled training and validation clips."""

import hashlib
import json
import logging
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.recipes.hubert import audio, labels, synthetic
from isobatch.recipes.hubert.audio import Clip
from isobatch.recipes.hubert.cache import cache_root, made_once
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.progress import progress

FORMAT = 1
"""Part of each cached folder's name. Raise it when what is stored, or how it is computed, changes."""

log = logging.getLogger("isobatch")


@dataclass(frozen=True)
class Labelled:
    clip: Clip
    offset: int
    """Where its labels start in the corpus's label file."""


@dataclass
class Corpus:
    root: Path
    folder: Path
    train: list[Labelled]
    validation: list[Labelled]
    frequencies: NDArray[np.float64]
    """Each label's share of the training frames."""

    @cached_property
    def labels(self) -> NDArray[np.int16]:
        return np.memmap(self.folder / "labels.int16", dtype="<i2", mode="r")


def load_corpus(config: DataConfig) -> Corpus:
    cache = cache_root(config.cache)
    if config.root is None:
        log.warning(
            "This audio is synthetic, not speech. For real audio, set data.root to a folder of WAV or FLAC files."
        )
        root = made_once(cache / f"synthetic-v{FORMAT}", synthetic.write_corpus, "the synthetic corpus")
    else:
        root = Path(config.root).expanduser()
    files = audio.find_files(root)
    name = f"labels-v{FORMAT}-{_fingerprint(root, files, config)}"
    folder = made_once(cache / name, partial(_prepare, root, files, config), "the labels")
    index = json.loads((folder / "index.json").read_text())
    if skipped := index["skipped"]:
        listed = ", ".join(skipped[:5]) + (f" and more, listed in {folder / 'index.json'}" if skipped[5:] else "")
        log.warning("Skipped audio that is unreadable or under 0.1 s, in %d file(s): %s", len(skipped), listed)
    train, validation = ([Labelled(Clip(*row[:3]), row[3]) for row in index[part]] for part in ("train", "validation"))
    counts = np.array(index["counts"]) + 1.0  # no label is impossible
    return Corpus(root, folder, train, validation, counts / counts.sum())


def _fingerprint(root: Path, files: list[str], config: DataConfig) -> str:
    settings = [str(root.resolve()), config.validation_fraction, config.seed, config.clusters, config.max_seconds]
    digest = hashlib.sha256(json.dumps(settings).encode())
    for file in files:
        status = (root / file).stat() if (root / file).exists() else None
        digest.update(json.dumps([file, status and status.st_size, status and status.st_mtime_ns]).encode())
    return digest.hexdigest()[:16]


def _prepare(root: Path, files: list[str], config: DataConfig, folder: Path) -> None:
    by_file = {file: _clips_of(root, file, config) for file in progress(files, "Listing audio")}
    skipped = {file for file, clips in by_file.items() if not clips}
    train, validation = _split([clips for clips in by_file.values() if clips], config, root)
    centres = labels.fit_centres(root, train, config.clusters, config.seed)
    index: dict[str, Any] = {"train": [], "validation": []}
    counts, offset = np.zeros(config.clusters, dtype=np.int64), 0
    parts = [("train", clip) for clip in train] + [("validation", clip) for clip in validation]
    with (folder / "labels.int16").open("wb") as stream:
        for part, clip in progress(parts, "Labelling audio"):
            found = labels.label(root, clip, centres)
            if found is None:
                skipped.add(clip.file)
                continue
            stream.write(found.astype("<i2").tobytes())
            index[part].append([*astuple(clip), offset])
            offset += len(found)
            counts += np.bincount(found, minlength=config.clusters) * (part == "train")
    if not index["validation"]:
        raise UsageError(f"No validation audio could be read. Mend or remove these files: {', '.join(sorted(skipped))}")
    np.save(folder / "centres.npy", centres)
    (folder / "index.json").write_text(json.dumps({**index, "counts": counts.tolist(), "skipped": sorted(skipped)}))


def _clips_of(root: Path, file: str, config: DataConfig) -> list[Clip]:
    try:
        return audio.clips_of(root, file, int(config.max_seconds * audio.FRAME_RATE))
    except soundfile.SoundFileError:
        return []


def _split(by_file: list[list[Clip]], config: DataConfig, root: Path) -> tuple[list[Clip], list[Clip]]:
    """Whole files go to one side or the other. A corpus of one long file is split by clip."""
    groups = [[clip] for clip in by_file[0]] if len(by_file) == 1 else by_file
    if len(groups) < 2:
        raise UsageError(
            f"{root} holds {len(groups)} readable clip(s) of 0.1 s or more, but training and validation need one "
            "each. Add audio to it."
        )
    count = min(max(1, round(len(groups) * config.validation_fraction)), len(groups) - 1)
    held_out = set(np.random.default_rng(config.seed).permutation(len(groups))[:count].tolist())
    train = [clip for position, clips in enumerate(groups) if position not in held_out for clip in clips]
    return train, [clip for position in sorted(held_out) for clip in groups[position]]
