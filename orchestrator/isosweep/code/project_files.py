"""Chooses the files of the working folder that `ship_code` takes."""

import os
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from isobatch.units import format_bytes
from isosweep.code.secret_files import why_secret
from isosweep.errors import InputError
from isosweep.protocol.records import MAX_CODE_BYTES

MAX_FILES = 20_000
_CACHES = {".git", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".DS_Store"}
_OUTPUTS = {"wandb", "lightning_logs", "node_modules"}
_REPORT = Path("report.html")
"""What `sweep report` writes by default."""
_MAX_NAMES_LISTED = 30


class TooLargeError(InputError):
    """The project is past the limit on its size or on its number of files."""


@dataclass
class ProjectFiles:
    """Holds what is shipped and what is not, by path from the project's folder."""

    files: dict[str, Path] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each file that git does not ignore, but that is not shipped."""
    ignored: list[str] = field(default_factory=list)
    """What git ignores, and the folders of environments and of earlier runs."""
    size: int = 0

    def describe(self) -> list[str]:
        """Return lines that list what is shipped, by folder if there is much, and what is left out."""
        names = sorted(self.files)
        if len(names) > _MAX_NAMES_LISTED:
            counts = Counter(_top_level(name) for name in names)
            names = [f"{name} ({count} files)" if name.endswith("/") else name for name, count in counts.items()]
        lines = [f"Shipping {len(self.files)} file(s), {format_bytes(self.size)}, of {Path.cwd()}: {', '.join(names)}"]
        return lines + [f"Left out {name}: {reason}." for name, reason in sorted(self.left_out.items())]


def choose_files(state_dir: Path, data_paths: Sequence[Path] = ()) -> ProjectFiles:
    """Return the files that git tracks or does not ignore, or with no git the folder's, apart from secrets.

    Nothing under `data_paths` is taken. Raises `TooLargeError` as soon as the files are too many or too large.
    """
    chooser = _Chooser(state_dir.resolve(), data_paths)
    try:
        chooser.add_folder(Path())
        chooser.add_links()
    except OSError as error:
        raise InputError(
            f"Cannot ship {error.filename}: {error.strerror}. Make it readable, or list it in .gitignore."
        ) from None
    return chooser.project


class _Chooser:
    """Fills a `ProjectFiles`. Every path is relative to the working folder."""

    def __init__(self, state_dir: Path, data_paths: Sequence[Path]) -> None:
        self.project = ProjectFiles()
        self._data_paths = data_paths
        for path in data_paths:
            if not path.is_absolute() and path.exists():
                self.project.left_out[str(path)] = "it is under same_data, and too large. Each agent needs its own"
        self._state_dir = state_dir
        self._root = Path.cwd()
        self._links: list[Path] = []
        self._sizes: Counter[str] = Counter()

    def add_folder(self, folder: Path) -> None:
        """Add the project's folder, or that of a repository inside it."""
        if not _is_under_git(folder):
            for path in self._walk(folder):
                self._add(path)
            return
        ignored = _list_with_git(folder, "--others", "--exclude-standard", "--ignored", "--directory")
        self.project.ignored += [str(path) for path in ignored if not _CACHES.intersection(path.parts)]
        for path in _list_with_git(folder, "--cached"):
            self._add(path)
        skipped: dict[Path, bool] = {}
        for path in _list_with_git(folder, "--others", "--exclude-standard"):
            for step in (*reversed(path.parents[:-1]), path):
                if step not in skipped:
                    skipped[step] = self._skip(step)
                if skipped[step]:
                    break
            else:
                self._add(path)

    def add_links(self) -> None:
        """Ship a symbolic link as a copy of what it leads to, if that is shipped itself."""
        files = dict(self.project.files)
        for link in self._links:
            target = Path(os.path.realpath(link))
            within = {file: self._root / file for file in files.values()}
            copies = {file: path.relative_to(target) for file, path in within.items() if path.is_relative_to(target)}
            if not copies or self._root.is_relative_to(target):
                self.project.left_out[str(link)] = "it is a link to something that is not shipped"
                continue
            for file, below in copies.items():
                self._take(str(link / below), file)

    def _walk(self, folder: Path) -> Iterator[Path]:
        for path in folder.iterdir():
            if self._skip(path):
                continue
            if path.is_dir() and not path.is_symlink() and not (path / ".git").exists():
                yield from self._walk(path)
            else:
                yield path

    def _skip(self, path: Path) -> bool:
        """Return whether something that git does not track is no part of the project. If so, note it as ignored."""
        if path.name in _CACHES or path in self._data_paths or self._root / path == self._state_dir:
            return True
        if not path.is_dir():
            return path == _REPORT
        is_environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()
        is_output = (path.name in _OUTPUTS or path.name.startswith("isosweep-backup-")) and not (
            path / "__init__.py"
        ).exists()
        if is_environment or is_output:
            self.project.ignored.append(str(path))
        return is_environment or is_output

    def _add(self, path: Path) -> None:
        name = str(path)
        if any(path.is_relative_to(data_path) for data_path in self._data_paths):
            return
        if not name.isprintable():
            self.project.left_out[ascii(name)] = "its name is not printable text"
        elif path.is_symlink():
            self._links.append(path)
        elif path.is_dir():
            if (path / ".git").exists():  # A submodule that is not checked out is an empty folder.
                self.add_folder(path)
        elif path.is_file() and not (self._root / path).is_relative_to(self._state_dir):
            if reason := why_secret(name, path):
                self.project.left_out[name] = reason
            else:
                self._take(name, path)

    def _take(self, name: str, file: Path) -> None:
        project = self.project
        size = file.stat().st_size
        project.files[name] = file
        project.size += size
        self._sizes[_top_level(name)] += size
        if project.size > MAX_CODE_BYTES or len(project.files) > MAX_FILES:
            largest = ", ".join(f"{top} ({format_bytes(total)})" for top, total in self._sizes.most_common(3))
            raise TooLargeError(
                f"ship_code takes at most {MAX_CODE_BYTES // 2**20} MiB in {MAX_FILES:,} files, and {self._root} has "
                f"more. The largest so far: {largest}. List data under same_data. Or have git ignore data and "
                "weights, after `git init` if this is no repository."
            )


def _top_level(name: str) -> str:
    """Return a file's name if it is at the top of the project, and else that of its top folder with a slash."""
    top, slash, _ = name.partition("/")
    return top + slash


def _is_under_git(folder: Path) -> bool:
    """Return whether the folder is in a repository which does not ignore it altogether."""
    absolute = folder.absolute()
    if (absolute / ".git").exists():
        return True
    if not any((parent / ".git").exists() for parent in absolute.parents):
        return False
    return _run_git(folder, "check-ignore", "--quiet", ".").returncode != 0


def _list_with_git(folder: Path, *options: str) -> list[Path]:
    result = _run_git(folder, "ls-files", "-z", *options)
    if result.returncode != 0:
        reason = result.stderr.decode(errors="replace").strip()
        raise InputError(f"git cannot list the files to ship. Mend this, and launch again: {reason}")
    names = dict.fromkeys(result.stdout.split(b"\0"))  # A file with a merge conflict is listed once for each side.
    return [folder / os.fsdecode(name) for name in names if name]


def _run_git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    except FileNotFoundError:
        raise InputError("This folder is in a git repository, so ship_code needs git. Install it.") from None
