"""Reads a manifest's lines, and tells its folder and its rows from the text that people add.

A manifest is UTF-8 text. It starts with the audio's folder. Each later line is a row: a file's path, a tab, and its
length, whose value is not used. A title, a heading, a total or a footnote is a *note*, and may be anywhere.
"""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from isobatch.errors import UsageError

_AUDIO_SUFFIX = r"\.(wave?|flac|ogg|oga|opus|mp3|m4a|aac|aif[fc]?|au|caf|sph|nist|w64|rf64)"
_ENDS_WITH_AUDIO_SUFFIX = re.compile(_AUDIO_SUFFIX + "$", re.IGNORECASE)
_HAS_AUDIO_SUFFIX = re.compile(_AUDIO_SUFFIX + r"\b", re.IGNORECASE)
_ENDS_WITH_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
_LENGTH_WITHOUT_TAB = re.compile(r"[,; ]+\d+$")
_NUMBER = re.compile(r"\d[\d.,\s]*(e\+?\d+)?", re.IGNORECASE)
_TOTAL = re.compile(r"(^|\s)((sub-?)?totals?|sum)($|[\s:])", re.IGNORECASE)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")

_SAVE_AS_UTF_8 = "Save the file as UTF-8."
_SAVE_WITH_TABS = "Save the file with a tab between each path and its length, and with no quotes."


class Line(NamedTuple):
    """Holds a line of a manifest that is not blank."""

    number: int
    text: str
    name: str
    """The first column, with forward slashes. In a row, it is the file's path."""
    has_length: bool
    """Whether the second column is a number."""


class _Form(NamedTuple):
    """Describes how a line looks, so that a missing file's row can be compared with the other rows."""

    suffix: str
    has_spaces: bool
    has_digits_or_folders: bool
    has_length: bool


class ManifestRows:
    """Tells a manifest's rows from its notes, given the audio's folder and the number of the line that names it."""

    def __init__(self, manifest: Path, root: Path, folder_line: int) -> None:
        self._manifest = manifest
        self._root = root
        self._folder_line = folder_line

    def rows(self) -> Iterator[Line]:
        """Yield the lines that name a file, which may be missing."""
        for line in self._lines():
            if self._is_row(line):
                require_utf_8(self._root, line.name, f"{self._manifest}:{line.number}")
                yield line

    def notes(self) -> Iterator[Line]:
        """Yield the lines that name no file."""
        return (line for line in self._lines() if not self._is_row(line))

    def _lines(self) -> Iterator[Line]:
        """Yield all lines but the folder's. If a manifest has no such line, a row may have been taken for it."""
        for line in _filled_lines(self._manifest):
            if line.number != self._folder_line or self._is_file(line.name):
                yield line

    def _is_row(self, line: Line) -> bool:
        """Return whether the line is a row. Raises `UsageError` if it is in another format, or could be a note too."""
        if _is_plainly_a_row(line):
            return True
        where = f"{self._manifest}:{line.number}"
        if self._is_in_another_format(line):
            raise UsageError(f"{where}: {line.name!r} is not a file's path. {_SAVE_WITH_TABS}")
        if self._is_file(line.name):
            return True
        mentions_audio = _HAS_AUDIO_SUFFIX.search(line.text)
        if not mentions_audio and (_TOTAL.search(line.name) or not line.name):
            return False
        if _form_of(line) in self._forms_of_files:
            return True
        if line.has_length or mentions_audio:
            raise UsageError(
                f"{where}: {line.text!r} could be a file's row or a note, and there is no {self._root / line.name}. "
                "If it is a title, a total or a footnote, delete the line. Otherwise correct its path, or data.root."
            )
        return False

    def _is_in_another_format(self, line: Line) -> bool:
        """Return whether the line names a file, but in quotes or without the tab that should follow."""
        if self._is_file(line.name):
            return "\t" not in line.text and not _ENDS_WITH_SUFFIX.search(line.name)
        bare_name = _LENGTH_WITHOUT_TAB.sub("", line.name).strip('"')
        names_a_file = bool(_ENDS_WITH_AUDIO_SUFFIX.search(bare_name)) or self._is_file(bare_name)
        return bare_name != line.name and names_a_file

    def _is_file(self, name: str) -> bool:
        return os.path.lexists(self._root / name) and not is_folder(self._root / name)

    @cached_property
    def _forms_of_files(self) -> set[_Form]:
        """Return the forms of the unusual rows whose files exist. A line of such a form is a missing file's row."""
        unusual_lines = (line for line in self._lines() if not _is_plainly_a_row(line))
        return {_form_of(line) for line in unusual_lines if self._is_file(line.name)}


def find_folder_line(manifest: Path, is_needed: bool) -> tuple[int, str]:
    """Return the number and the text of the line, above the audio files, that names their folder.

    If the folder `is_needed`, that line must be there, and no other may name another folder.
    """
    candidates = _folder_candidates(manifest, is_needed)
    if not candidates:
        return 0, ""
    folders = {number: text for number, text in candidates.items() if is_folder(locate_folder(manifest, text))}
    if is_needed and len({locate_folder(manifest, text).resolve() for text in folders.values()}) > 1:
        listed = " and ".join(f"{text!r} on line {number}" for number, text in folders.items())
        raise UsageError(f"{manifest}: {listed} are folders. Keep only the audio's, or set data.root to it.")
    most_like_a_path = max(candidates, key=lambda number: (candidates[number][0] == "/", "/" in candidates[number]))
    number = min(folders, default=most_like_a_path)
    folder = candidates[number]
    if (folder.startswith('"') and folder.endswith('"')) or folder.endswith((",", ";")):
        raise UsageError(f"{manifest}:{number}: {folder!r} is not a folder's path. {_SAVE_WITH_TABS}")
    return number, folder


def _folder_candidates(manifest: Path, is_needed: bool) -> dict[int, str]:
    """Return the lines of one column that come before the first audio file's, by their numbers."""
    first_lines = takewhile(lambda line: not _names_audio(line), _filled_lines(manifest))
    candidates = {line.number: line.text.strip() for line in first_lines if "\t" not in line.text.strip()}
    _, first_text = next(read_lines(manifest), (1, ""))
    if not candidates and (is_needed or _HAS_AUDIO_SUFFIX.search(first_text)):
        raise UsageError(f"{manifest}:1: the first line must be the audio's folder, not {first_text!r}. Put it there.")
    return candidates


def locate_folder(manifest: Path, folder: str) -> Path:
    """Return the folder that a manifest names. A relative one is looked for in the working folder, then beside it."""
    if not is_folder(folder) and is_folder(manifest.parent / folder):
        return manifest.parent / folder
    return Path(folder)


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


def require_utf_8(folder: Path, name: str, where: str) -> None:
    """Refuse a name that is not UTF-8, unless something in the folder is named with those very bytes."""
    if _UNDECODED_BYTE.search(name) and not os.path.lexists(folder / name):
        raise UsageError(f"{where}: this path is not in UTF-8, and nothing has that name. {_SAVE_AS_UTF_8}")


def is_folder(path: Path | str) -> bool:
    """Return whether there is such a folder. Any text is allowed, however long."""
    return os.path.isdir(path)  # noqa: PTH112, which unlike Path's takes any text


def _filled_lines(manifest: Path) -> Iterator[Line]:
    for number, text in read_lines(manifest):
        if text.strip():
            name, _, other_columns = text.partition("\t")
            length = other_columns.partition("\t")[0].strip()
            yield Line(number, text, name.strip().replace("\\", "/"), bool(_NUMBER.fullmatch(length)))


def _is_plainly_a_row(line: Line) -> bool:
    """Return whether the text alone shows a row. A sentence may end in an audio file's name too."""
    return bool(_ENDS_WITH_AUDIO_SUFFIX.search(line.name)) and (line.has_length or " " not in line.name)


def _names_audio(line: Line) -> bool:
    """Return whether the line starts with an audio file's name, whatever separates that from its length."""
    return bool(_ENDS_WITH_AUDIO_SUFFIX.search(_LENGTH_WITHOUT_TAB.sub("", line.name)))


def _form_of(line: Line) -> _Form:
    suffix = _ENDS_WITH_SUFFIX.search(line.name)
    return _Form(
        suffix=suffix[0].lower() if suffix else "",
        has_spaces=" " in line.name,
        has_digits_or_folders=bool(re.search(r"[\d/]", line.name)),
        has_length=line.has_length,
    )
