"""Chooses the files of the working folder that `ship_code` takes."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from isobatch.units import format_bytes
from isosweep.code.gitignore import IgnoreRules, can_ask_git, list_with_git
from isosweep.code.secret_files import NOT_SECRET_ADVICE, why_secret
from isosweep.code.secret_names import has_secret_name
from isosweep.code.secret_values import SecretValues
from isosweep.code.state_files import is_database_file, is_state_folder
from isosweep.errors import InputError
from isosweep.protocol.records import MAX_CODE_BYTES

MAX_FILES = 20_000
_CACHES = {".git", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".DS_Store"}
_OUTPUTS = {"wandb", "lightning_logs", "node_modules"}
_BY_PRODUCT_SUFFIXES = {".egg-info", ".err", ".log", ".o", ".out", ".pyc"}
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
    with_secret: list[str] = field(default_factory=list)
    """Those of the files in `left_out` that hold a secret, though their names do not say so."""
    ignored: list[str] = field(default_factory=list)
    """What git ignores, and the folders of environments and of earlier runs."""
    ignored_data: dict[str, str] = field(default_factory=dict)
    """The reason for each folder or file at the top that may hold data, and of which git ignores all or a part."""
    size: int = 0

    @property
    def reasons(self) -> dict[str, str]:
        """Why each thing is left out that the user should hear of."""
        return self.ignored_data | self.left_out

    def describe(self) -> list[str]:
        """Return lines that list what is shipped, by folder if there is much, and what is left out."""
        names = sorted(self.files)
        if len(names) > _MAX_NAMES_LISTED:
            counts = Counter(_top_level(name) for name in names)
            names = [f"{name} ({count} files)" if name.endswith("/") else name for name, count in counts.items()]
        lines = [f"Shipping {len(self.files)} file(s), {format_bytes(self.size)}, of {Path.cwd()}: {', '.join(names)}"]
        return lines + [f"Left out {name}: {reason}." for name, reason in sorted(self.reasons.items())]


def choose_files(
    state_dir: Path, secrets: SecretValues, data_paths: Sequence[Path] = (), not_secret: Sequence[str] = ()
) -> ProjectFiles:
    """Return the files that git tracks or would not ignore, apart from secrets and isosweep's own state.

    Nothing under `data_paths` is taken. A file that a pattern in `not_secret` matches is searched only for the
    launcher's own secrets. Raises `TooLargeError` as soon as the files are too many or too large.
    """
    if Path.cwd().is_relative_to(state_dir.resolve()) or is_state_folder(Path()):
        raise InputError(
            f"{Path.cwd()} is or lies in a state folder of isosweep's, which is never shipped. Give the project a "
            "folder of its own, or set SWEEP_HOME to another folder and move the state there."
        )
    chooser = _Chooser(state_dir.resolve(), secrets, data_paths, GitIgnoreSpec.from_lines(not_secret))
    try:
        chooser.add_folder(Path())
        chooser.remove_secrets()
        chooser.add_links()
    except OSError as error:
        raise InputError(
            f"Cannot ship {error.filename}: {error.strerror}. Make it readable, or list it in .gitignore."
        ) from None
    return chooser.project


class _Chooser:
    """Fills a `ProjectFiles`. Every path is relative to the working folder."""

    def __init__(
        self, state_dir: Path, secrets: SecretValues, data_paths: Sequence[Path], not_secret: GitIgnoreSpec
    ) -> None:
        self.project = ProjectFiles()
        self._secrets = secrets
        self._not_secret = not_secret
        self._data_paths = data_paths
        for path in data_paths:
            if not path.is_absolute() and path.exists():
                self.project.left_out[str(path)] = "it is under same_data, and too large. Each agent needs its own"
        self._state_dir = state_dir
        self._root = Path.cwd()
        self._links: list[Path] = []
        self._sizes: Counter[str] = Counter()
        self._is_state_by_folder: dict[Path, bool] = {}

    def add_folder(self, folder: Path) -> None:
        """Add the project's folder, or that of a repository inside it."""
        if not can_ask_git(folder):
            for path in self._walk(folder, IgnoreRules.above(folder)):
                self._add(path)
            return
        ignored = list_with_git(folder, "--others", "--exclude-standard", "--ignored", "--directory")
        parents = {path.parent for path in ignored}  # Git lists a folder of ignored files along with those files.
        for path in ignored:
            self._note_ignored(path, may_be_data=path not in parents)
        for path in list_with_git(folder, "--cached"):
            self._add(path)
        skipped: dict[Path, bool] = {}
        for path in list_with_git(folder, "--others", "--exclude-standard"):
            for step in (*reversed(path.parents[:-1]), path):
                if step not in skipped:
                    skipped[step] = self._skip(step)
                if skipped[step]:
                    break
            else:
                self._add(path)

    def remove_secrets(self) -> None:
        """Leave out the files that hold a secret. They are read only now that they are known to be within the limit."""
        project = self.project
        for name, file in list(project.files.items()):
            may_guess = not self._not_secret.match_file(name)
            if reason := why_secret(name, file.read_bytes(), self._secrets, may_guess=may_guess):
                project.left_out[name] = reason
                project.with_secret.append(name)
                project.size -= project.files.pop(name).stat().st_size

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

    def _walk(self, folder: Path, outer_rules: IgnoreRules) -> Iterator[Path]:
        rules = outer_rules.entering(folder)
        for path in folder.iterdir():
            if rules.ignores(path):
                self._note_ignored(path)
            elif self._skip(path):
                continue
            elif path.is_dir() and not path.is_symlink() and not (path / ".git").exists():
                yield from self._walk(path, rules)
            else:
                yield path

    def _skip(self, path: Path) -> bool:
        """Return whether something that git does not track is no part of the project. If so, note why."""
        if path.name in _CACHES or path in self._data_paths:
            return True
        if not path.is_dir():
            return path == _REPORT
        if _is_generated(path):
            self._note_ignored(path)
            return True
        return self._is_state(path)

    def _note_ignored(self, path: Path, may_be_data: bool = True) -> None:
        if _CACHES.intersection(path.parts) or self._secrets.find_in_text(str(path)):
            return
        self.project.ignored.append(str(path))
        top = path.parts[0] if path.parts else "."
        if may_be_data and not self._is_clutter(path) and top.isprintable():
            what = "it is ignored" if len(path.parts) == 1 else "only the files in it that are ignored"
            self.project.ignored_data.setdefault(top, f"{what}. If trials need that, each agent needs its own")

    def _is_clutter(self, path: Path) -> bool:
        is_by_product = path.suffix in _BY_PRODUCT_SUFFIXES or _is_generated(path)
        is_hidden = any(part.startswith(".") for part in path.parts)
        return is_by_product or is_hidden or self._root / path == self._state_dir

    def _is_state(self, folder: Path) -> bool:
        """Return whether this is a state folder or a backup. If so, note it, unless it is the one in use."""
        if self._root / folder == self._state_dir:
            return True
        if folder not in self._is_state_by_folder:
            self._is_state_by_folder[folder] = is_state_folder(folder)
            if self._is_state_by_folder[folder]:
                self.project.left_out[self._secrets.masked(str(folder))] = (
                    "it is a state folder or backup of isosweep's"
                )
        return self._is_state_by_folder[folder]

    def _add(self, path: Path) -> None:
        name = str(path)
        if any(path.is_relative_to(data_path) for data_path in self._data_paths):
            return
        if any(self._is_state(folder) for folder in reversed(path.parents[:-1])):
            return
        if secret := self._secrets.find_in_text(name):
            self.project.left_out[ascii(self._secrets.masked(name))] = f"its name holds {secret.name}"
        elif not name.isprintable():
            self.project.left_out[ascii(name)] = "its name is not printable text"
        elif path.is_symlink():
            self._links.append(path)
        elif path.is_dir():
            if (path / ".git").exists():  # A submodule that is not checked out is an empty folder.
                self.add_folder(path)
        elif path.is_file():
            if has_secret_name(name) and not self._not_secret.match_file(name):
                self.project.left_out[name] = f"its name looks like a secret's. {NOT_SECRET_ADVICE}"
            elif is_database_file(path):
                self.project.left_out[name] = "it is a database of isosweep's"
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
                f"more. The largest so far: {largest}. List data under same_data. Or list data and weights in "
                ".gitignore."
            )


def _top_level(name: str) -> str:
    """Return a file's name if it is at the top of the project, and else that of its top folder with a slash."""
    top, slash, _ = name.partition("/")
    return top + slash


def _is_generated(folder: Path) -> bool:
    """Return whether the folder is an environment, or the output of earlier runs."""
    is_environment = os.access(folder / "pyvenv.cfg", os.F_OK) or os.access(folder / "conda-meta", os.F_OK)
    return is_environment or (folder.name in _OUTPUTS and not os.access(folder / "__init__.py", os.F_OK))
