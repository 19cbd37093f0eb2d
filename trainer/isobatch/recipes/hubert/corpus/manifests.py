"""Lists a corpus's audio files, from a folder or from fairseq's or torchaudio's manifests.

A manifest's first line is the audio's folder. Each later line is a row: a file's path, a tab, and its length, which is
not used. A manifest is UTF-8 text.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import DataConfig

log = logging.getLogger("isobatch")

LIBRISPEECH_TRAINING = ("train-clean-100", "train-clean-360", "train-other-500")
LIBRISPEECH_TESTING = ("dev-clean", "dev-other", "test-clean", "test-other")

_AUDIO_SUFFIXES = (".wav", ".flac")
_ENDS_WITH_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
_LOOKS_LIKE_A_ROW = re.compile(r"\t|\.(wav|flac)([,; ]+\d+)?$", re.IGNORECASE)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")

_USE_ENVVAR = "write ${envvar:NAME} if that differs between machines"
_SAVE_AS_UTF_8 = "Save the file as UTF-8."
_SAVE_WITH_TABS = "Save the file with a tab between each path and its length, and with no quotes."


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

    def files(self) -> Iterator[AudioFile]:
        """Return the files, in the same order on every machine."""
        if self.manifest is None:
            return _walk_folder(self.root)
        return _read_manifest(self.manifest, self.root)


def find_sources(config: DataConfig, root: Path | None) -> list[AudioSource]:
    """Return the training files' source, followed by the validation files' if they have a manifest of their own."""
    if config.manifest is None:
        assert root is not None
        _require_folder(root, f"data.root is {str(root)!r}, but {root.absolute()}", "Point it at")
        return [AudioSource(root)]
    train = _training_manifest(Path(config.manifest).expanduser())
    validation = _validation_manifest(train)
    manifests = [train] if validation is None else [train, validation]
    sources = [AudioSource(_audio_root(path, root), path, _find_labels(path, train, config)) for path in manifests]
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


def _read_manifest(manifest: Path, root: Path) -> Iterator[AudioFile]:
    """Yield the files that a manifest lists.

    A row in another format raises `UsageError`, since it would otherwise be skipped as a missing file.
    """
    for number, line in read_lines(manifest):
        name, tab, _ = line.partition("\t")
        name = name.strip().replace("\\", "/")
        if number == 1 or not name:
            continue
        if _is_quoted(name) or not (tab or _ENDS_WITH_SUFFIX.search(name)):
            raise UsageError(f"{manifest}:{number}: {name!r} is not a file's path. {_SAVE_WITH_TABS}")
        _require_utf_8(root, name, f"{manifest}:{number}")
        yield AudioFile(name, number)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, from 1. Bytes that are not UTF-8 are kept, as a file's name may have them."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise UsageError(
                        f"{path}:{number}: this is not text in UTF-8, as manifests and labels are, even label_*.pt. "
                        f"{_SAVE_AS_UTF_8}"
                    )
                yield number, line.rstrip("\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _is_quoted(text: str) -> bool:
    return text.startswith('"') and text.endswith('"')


def _require_utf_8(folder: Path, name: str, where: str) -> None:
    """Refuse a name that is not UTF-8, unless something in the folder is named with those very bytes."""
    if _UNDECODED_BYTE.search(name) and not os.path.lexists(folder / name):
        raise UsageError(f"{where}: this path is not in UTF-8, and nothing has that name. {_SAVE_AS_UTF_8}")


def _is_folder(path: Path | str) -> bool:
    return os.path.isdir(path)  # noqa: PTH112, which unlike Path's takes any text


def _require_folder(path: Path, subject: str, fix: str) -> None:
    if not _is_folder(path):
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


def _audio_root(manifest: Path, given_root: Path | None) -> Path:
    """Return `given_root`, or else the folder on the manifest's first line.

    A relative folder is looked for in the working folder, and then beside the manifest.
    """
    _, line = next(read_lines(manifest), (1, ""))
    folder = line.strip()
    if _LOOKS_LIKE_A_ROW.search(folder) or not (folder or given_root):
        raise UsageError(f"{manifest}:1: the first line must be the audio's folder. Add it.")
    if _is_quoted(folder) or folder.endswith((",", ";")):
        raise UsageError(f"{manifest}:1: {folder!r} is not a folder's path. {_SAVE_WITH_TABS}")
    if given_root is not None:
        return given_root
    if not _is_folder(folder) and _is_folder(manifest.parent / folder):
        return manifest.parent / folder
    _require_utf_8(Path(), folder, f"{manifest}:1")
    _require_folder(Path(folder), f"{manifest}:1: {folder}", "Set data.root to")
    return Path(folder)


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
