"""Where a corpus's files are listed: in a folder, or in fairseq's or torchaudio's manifests.

Labels that fairseq or torchaudio made: a line of numbers for each row of a manifest.
"""

import codecs
import logging
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE

log = logging.getLogger("isobatch")

LIBRISPEECH_TRAINING = ("train-clean-100", "train-clean-360", "train-other-500")
LIBRISPEECH_TESTING = ("dev-clean", "dev-other", "test-clean", "test-other")

_SUFFIXES = (".wav", ".flac")
_ELSEWHERE = "write ${envvar:NAME} if that differs between machines"
_TOLERANCE_SECONDS = 0.1
"""fairseq's."""
_MOST = 2**15
_REMAKE = "Make the labels again from this manifest."


@dataclass(frozen=True)
class AudioSource:
    root: Path
    manifest: Path | None = None
    labels: Path | None = None
    """With a line for each of the manifest's rows."""

    def files(self) -> Iterator[tuple[str, int]]:
        """Each name, relative to the root, with its line in the manifest. Every machine finds the same order."""
        if self.manifest is None:
            return ((name, 0) for name in _walk(self.root))
        rows = ((_first_cell(line), number) for number, line in lines(self.manifest) if number > 1)
        return ((name.replace("\\", "/"), number) for name, number in rows if name)


def find(config: DataConfig, root: Path | None) -> list[AudioSource]:
    """The training files; then the validation files, if they have a manifest of their own."""
    if config.manifest is None:
        assert root is not None
        return [AudioSource(_folder(root, f"data.root is {str(root)!r}, but {root.absolute()}", "Point it at"))]
    train = _training_manifest(Path(config.manifest).expanduser())
    renamed = (train.with_name(word.join(train.name.rsplit("train", 1))) for word in ("valid", "dev", "val"))
    manifests = [train, *[path for path in renamed if path != train and path.is_file()][:1]]
    sources = [AudioSource(_root_of(path, root), path, _labels_of(path, train, config)) for path in manifests]
    if (sources[0].labels is None) != (sources[-1].labels is None):
        lacking = next(source.manifest for source in sources if source.labels is None)
        raise UsageError(f"{lacking} has no label file, though the other manifest has. Put one beside that one's.")
    return sources


def lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_wide else "utf-8-sig", errors="surrogateescape") as text:
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise UsageError(f"{path}:{number}: this is not text. Manifests and labels are, even label_*.pt.")
                yield number, line.rstrip("\n\x1a")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is cut short')}.") from None


def _first_cell(row: str) -> str:
    """The length after it is not needed. A spreadsheet may have put a comma or semicolon before that."""
    return _unquoted(row.partition("\t")[0] if "\t" in row else re.sub(r'[,; ]+"?\d+"?\s*$', "", row))


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _folder(path: Path, subject: str, fix: str) -> Path:
    if not os.path.isdir(path):  # noqa: PTH112, which unlike Path's takes any text
        raise UsageError(f"{subject} is not a folder on this machine. {fix} the folder of the audio; {_ELSEWHERE}.")
    return path


def _walk(root: Path) -> Iterator[str]:
    """Through links. Beside LibriSpeech's training sets, its development and test sets are left out."""
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        left_out = LIBRISPEECH_TESTING if set(LIBRISPEECH_TRAINING) & set(subfolders) else ()
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in left_out)
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        yield from (prefix + name for name in sorted(names) if name.lower().endswith(_SUFFIXES) and name[0] != ".")


def _training_manifest(given: Path) -> Path:
    found = [given] if given.is_file() else sorted([*given.glob("*train*.tsv"), *given.glob("tsv/*train*.tsv")])
    if len(found) != 1:
        problem = f"holds {len(found)} files named like train.tsv" if given.is_dir() else "is not on this machine"
        raise UsageError(f"data.manifest is {str(given)!r}, which {problem}. Name the training .tsv; {_ELSEWHERE}.")
    return found[0]


def _root_of(manifest: Path, given: Path | None) -> Path:
    line = next(lines(manifest), (1, ""))[1]
    first = _unquoted(line.rstrip(",; \t"))
    if "\t" in first or _first_cell(first).lower().endswith(_SUFFIXES) or not (first or given):
        raise UsageError(f"{manifest}:1: the first line must be the audio's folder. Add it.")
    if given is not None:
        return given
    beside = manifest.parent / first
    root = beside if os.path.isdir(beside) and not os.path.isdir(first) else Path(first)  # noqa: PTH112
    return _folder(root, f"{manifest}:1: {first}", "Set data.root to")


def _labels_of(manifest: Path, train: Path, config: DataConfig) -> Path | None:
    """fairseq's are SPLIT.km, and torchaudio's ../label/label_SPLIT.pt."""
    if config.teacher is not None:
        return None
    given = None if config.labels is None else Path(config.labels).expanduser()
    if given is not None and given.is_file() and manifest == train:
        return given
    split = manifest.stem.rpartition("_")[2]
    names = [f"{manifest.stem}.km", f"label_{split}.pt"]
    if given is not None and given.is_file():
        given, names = given.parent, [split.join(given.name.rsplit("train", 1))] * ("train" in given.name) + names
    folders = [manifest.parent, manifest.absolute().parent.parent / "label"] if given is None else [given]
    found = next((folder / name for folder in folders for name in names if (folder / name).is_file()), None)
    if found is None and given is not None:
        raise UsageError(f"data.labels leads to {given}, which has no {' or '.join(names)} for {manifest}. Check it.")
    unused = [] if found else sorted(manifest.parent.glob(f"{manifest.stem}*.km"))
    if unused:
        log.warning("Warning: labels are made from MFCCs, and %s is not used. For that, set data.labels.", unused[0])
    return found


class LabelFile:
    def __init__(self, source: AudioSource, clusters: int | None, per_frame: int = 0) -> None:
        """`per_frame` is 2 for 100 Hz and 1 for 50 Hz. With 0, the first lines decide."""
        assert source.labels is not None
        self._source, self._clusters, self._lines = source, clusters, lines(source.labels)
        self._count, self.per_frame = 0, per_frame

    def take(self, rows: Sequence[tuple[str, int]], seconds: Sequence[float]) -> list[NDArray[np.int16]]:
        """For the manifest's next rows, one label per frame. A skipped file has 0 seconds, and is not checked."""
        first, found = self._count + 1, [self._next(row) for row in rows]
        if not self.per_frame and (
            rates := [len(ids) / time for ids, time in zip(found, seconds, strict=True) if time]
        ):
            self.per_frame = 2 if statistics.median(rates) > 1.5 * FRAME_RATE else 1
        rate = FRAME_RATE * self.per_frame
        for number, (ids, time, (name, line)) in enumerate(zip(found, seconds, rows, strict=True), first):
            if time and (abs(len(ids) / rate - time) > _TOLERANCE_SECONDS or not len(ids)):
                raise UsageError(
                    f"{self._source.labels}:{number}: {len(ids)} labels at {rate} Hz cover {len(ids) / rate:.2f} s, "
                    f"but {name} ({self._source.manifest}:{line}) lasts {time:.2f} s. {_REMAKE}"
                )
        return [ids[:: self.per_frame or 1] for ids in found]

    def close(self) -> None:
        for number, line in self._lines:
            if line.strip():
                raise UsageError(
                    f"{self._source.labels}:{number}: these labels have no audio, since {self._source.manifest} has "
                    f"only {self._count} rows. {_REMAKE}"
                )

    def _next(self, row: tuple[str, int]) -> NDArray[np.int16]:
        self._count += 1
        where, (_, line) = f"{self._source.labels}:{self._count}", next(self._lines, (0, None))
        if line is None:
            raise UsageError(
                f"{where}: it ends here, with no labels for {row[0]} ({self._source.manifest}:{row[1]}). {_REMAKE}"
            )
        try:
            ids = np.array(line.split(), dtype=np.int64)
        except (ValueError, OverflowError):
            raise UsageError(f"{where}: labels must be whole numbers with spaces between them.") from None
        if len(ids) and (ids.min() < 0 or ids.max() >= _MOST):
            raise UsageError(f"{where}: labels must be from 0 to {_MOST - 1}.")
        if len(ids) and self._clusters is not None and ids.max() >= self._clusters:
            raise UsageError(
                f"{where}: it has label {ids.max()}, but data.clusters is {self._clusters}. Leave that out."
            )
        return ids.astype("<i2")
