"""Lists a corpus's audio files, from a folder or from fairseq's or torchaudio's manifests."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus.manifest_lines import (
    ManifestRows,
    find_folder_line,
    is_folder,
    locate_folder,
    require_utf_8,
)

log = logging.getLogger("isobatch")

LIBRISPEECH_TRAINING = ("train-clean-100", "train-clean-360", "train-other-500")
LIBRISPEECH_TESTING = ("dev-clean", "dev-other", "test-clean", "test-other")

_AUDIO_SUFFIXES = (".wav", ".flac")
_MAX_NOTES_SHOWN = 5
_USE_ENVVAR = "write ${envvar:NAME} if that differs between machines"


class AudioFile(NamedTuple):
    """Names one file of a corpus."""

    name: str
    """The file's path, relative to the source's root."""
    line: int
    """The file's line in the manifest, or 0 if there is no manifest."""


@dataclass(frozen=True)
class AudioSource:
    """Holds a folder of audio, with the manifest that lists its files and their label file, if it has those."""

    root: Path
    manifest: Path | None = None
    labels: Path | None = None
    folder_line: int = 1
    """The number of the manifest's line that names the audio's folder, or 0 if none does."""

    def files(self) -> Iterator[AudioFile]:
        """Return the files, in the same order on every machine."""
        if self.manifest is None:
            return _walk_folder(self.root)
        rows = ManifestRows(self.manifest, self.root, self.folder_line).rows()
        return (AudioFile(row.name, row.number) for row in rows)


def find_sources(config: DataConfig, root: Path | None) -> list[AudioSource]:
    """Return the training files' source, followed by the validation files' if they have a manifest of their own."""
    if config.manifest is None:
        assert root is not None
        _require_folder(root, f"data.root is {str(root)!r}, but {root.absolute()}", "Point it at")
        return [AudioSource(root)]
    train = _training_manifest(Path(config.manifest).expanduser())
    validation = _validation_manifest(train)
    manifests = [train] if validation is None else [train, validation]
    sources = [_manifest_source(path, root, _find_labels(path, train, config)) for path in manifests]
    unlabelled = [source.manifest for source in sources if source.labels is None]
    if 0 < len(unlabelled) < len(sources):
        raise UsageError(
            f"{unlabelled[0]} has no label file, though the other manifest has. Put one beside that one's."
        )
    return sources


def _walk_folder(root: Path) -> Iterator[AudioFile]:
    """Yield the audio files at any depth, following links and leaving out hidden names.

    Beside LibriSpeech's training sets, its development and test sets are left out too.
    """
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real_folder = Path(folder).resolve()
        if real_folder in visited:
            subfolders.clear()
            continue
        visited.add(real_folder)
        excluded = LIBRISPEECH_TESTING if set(LIBRISPEECH_TRAINING) & set(subfolders) else ()
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in excluded)
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        for name in sorted(names):
            if name.lower().endswith(_AUDIO_SUFFIXES) and not name.startswith("."):
                yield AudioFile(prefix + name, 0)


def _require_folder(path: Path, subject: str, fix: str) -> None:
    if not is_folder(path):
        raise UsageError(f"{subject} is not a folder on this machine. {fix} the folder of the audio; {_USE_ENVVAR}.")


def _training_manifest(given: Path) -> Path:
    """Return `given` if it is a file, and otherwise the one training manifest in that folder or its tsv/."""
    if given.is_file():
        return given
    candidates = [*given.glob("*train*.tsv"), *given.glob("tsv/*train*.tsv")]
    if len(candidates) != 1:
        problem = f"holds {len(candidates)} files named like train.tsv" if given.is_dir() else "is not on this machine"
        raise UsageError(f"data.manifest is {str(given)!r}, which {problem}. Name the training .tsv; {_USE_ENVVAR}.")
    return candidates[0]


def _validation_manifest(train: Path) -> Path | None:
    for split in ("valid", "dev", "val"):
        path = train.with_name(_name_for_split(train.name, split))
        if path != train and path.is_file():
            return path
    return None


def _name_for_split(name: str, split: str) -> str:
    """Return the file name with its last "train", if it has one, replaced by `split`."""
    return split.join(name.rsplit("train", 1))


def _manifest_source(manifest: Path, root: Path | None, labels: Path | None) -> AudioSource:
    """Return a manifest's source. Its audio is in `root`, or else in the folder that the manifest names."""
    folder_line, folder = find_folder_line(manifest, is_needed=root is None)
    if root is None:
        root = locate_folder(manifest, folder)
        require_utf_8(Path(), str(root), f"{manifest}:{folder_line}")
        _require_folder(root, f"{manifest}:{folder_line}: {folder}", "Set data.root to")
    if notes := list(ManifestRows(manifest, root, folder_line).notes()):
        listed = ", ".join(f"{note.text!r} on line {note.number}" for note in notes[:_MAX_NOTES_SHOWN])
        log.warning("Left out %d line(s) of %s that name no file: %s", len(notes), manifest, listed)
    return AudioSource(root, manifest, labels, folder_line)


def _find_labels(manifest: Path, train: Path, config: DataConfig) -> Path | None:
    """Return a manifest's label file, if any. fairseq's are SPLIT.km, and torchaudio's ../label/label_SPLIT.pt."""
    if config.teacher is not None:
        return None
    split = manifest.stem.rpartition("_")[2]
    names = [f"{manifest.stem}.km", f"label_{split}.pt"]
    if config.labels is None:
        labels = _first_file([manifest.parent, manifest.absolute().parent.parent / "label"], names)
        if labels is None:
            _warn_of_unused_labels(manifest)
        return labels
    given = Path(config.labels).expanduser()
    folder = given
    if given.is_file():
        if manifest == train:
            return given
        folder = given.parent
        if "train" in given.name:
            names.insert(0, _name_for_split(given.name, split))
    labels = _first_file([folder], names)
    if labels is None:
        raise UsageError(f"data.labels leads to {folder}, which has no {' or '.join(names)} for {manifest}. Check it.")
    return labels


def _first_file(folders: Sequence[Path], names: Sequence[str]) -> Path | None:
    for folder in folders:
        for name in names:
            if (folder / name).is_file():
                return folder / name
    return None


def _warn_of_unused_labels(manifest: Path) -> None:
    if unused := sorted(manifest.parent.glob(f"{manifest.stem}*.km")):
        log.warning("Warning: labels are made from MFCCs, and %s is not used. For that, set data.labels.", unused[0])
