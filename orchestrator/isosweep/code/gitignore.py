"""Says what git ignores in a folder. Git itself is asked if it can be, and otherwise `.gitignore` files are read."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from isosweep.errors import InputError


def can_ask_git(folder: Path) -> bool:
    """Return whether git is installed, and the folder is in a repository which does not ignore it altogether."""
    top = _repository_of(folder)
    if top is None or shutil.which("git") is None:
        return False
    return top == folder.absolute() or _run_git(folder, "check-ignore", "--quiet", ".").returncode != 0


def list_with_git(folder: Path, *options: str) -> list[Path]:
    """Return the paths that `git ls-files` lists with those options. Raises `InputError` if git fails."""
    result = _run_git(folder, "ls-files", "-z", *options)
    if result.returncode != 0:
        reason = result.stderr.decode(errors="replace").strip()
        raise InputError(f"git cannot list the files to ship. Mend this, and launch again: {reason}")
    names = dict.fromkeys(result.stdout.split(b"\0"))  # A file with a merge conflict is listed once for each side.
    return [folder / os.fsdecode(name) for name in names if name]


@dataclass(frozen=True)
class _Rule:
    """Holds one line of a `.gitignore` file."""

    prefix: str
    """The absolute path of the file's folder, with a slash at its end."""
    regex: re.Pattern[str]
    ignores: bool
    """False for a line that begins with `!`."""
    is_for_folders: bool

    def matches(self, absolute_path: str) -> bool:
        """Return whether the line names this path itself. pathspec also matches what lies below, and marks that."""
        match = self.regex.search(absolute_path.removeprefix(self.prefix))
        return match is not None and match.lastgroup is None


@dataclass(frozen=True)
class IgnoreRules:
    """Holds the `.gitignore` lines that apply to the entries of one folder."""

    rules: tuple[_Rule, ...] = ()

    @classmethod
    def above(cls, folder: Path) -> "IgnoreRules":
        """Return the lines of a repository around the folder. There are none if it ignores the folder altogether."""
        rules = cls()
        top = _repository_of(folder)
        if top is None:
            return rules
        parent = top
        for name in folder.absolute().relative_to(top).parts:
            rules = rules.entering(parent)
            parent /= name
            if rules.ignores(parent):
                return cls()
        return rules

    def entering(self, folder: Path) -> "IgnoreRules":
        """Return these lines, followed by those of the folder's own `.gitignore`."""
        return IgnoreRules((*self.rules, *_read_rules(folder)))

    def ignores(self, path: Path) -> bool:
        """Return whether an entry of the folder is ignored. The last line that names it decides."""
        absolute_path = str(path.absolute())
        is_folder = path.is_dir() and not path.is_symlink()
        for rule in reversed(self.rules):
            if (is_folder or not rule.is_for_folders) and rule.matches(absolute_path):
                return rule.ignores
        return False


def _read_rules(folder: Path) -> Iterator[_Rule]:
    file = folder / ".gitignore"
    if not file.is_file():
        return
    prefix = str(folder.absolute()).removesuffix("/") + "/"
    for line in file.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n"):
        is_for_folders = line.rstrip().endswith("/")
        glob = line.rstrip().removesuffix("/") if is_for_folders else line
        with suppress(ValueError):  # Git too skips a line that it cannot parse.
            for pattern in GitIgnoreSpec.from_lines([glob]).patterns:
                if pattern.regex is not None:
                    yield _Rule(prefix, pattern.regex, bool(pattern.include), is_for_folders)


def _repository_of(folder: Path) -> Path | None:
    """Return the top folder of the repository that the folder is in, or None."""
    absolute = folder.absolute()
    return next((top for top in (absolute, *absolute.parents) if (top / ".git").exists()), None)


def _run_git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
