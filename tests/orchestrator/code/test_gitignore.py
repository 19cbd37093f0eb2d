import os
import random
from itertools import product
from pathlib import Path

from isosweep.code.gitignore import list_with_git
from isosweep.code.project_files import choose_files
from isosweep.code.secret_values import SecretValues
from support.folders import git, write

FOLDERS = ["", "a/", "b/", "a/a/", "a/b/", "b/a/", "a/b/a/", "é d/"]
FILES = [folder + name for folder, name in product(FOLDERS, ["x.py", "y.log", "c", "#z"])]
GLOBS = ["*", "*/", "/*", "a", "a/", "/a", "b/", "a/*", "a/**", "a/**/", "a/b", "a/b/", "**/b", "a/**/c", "**/", "c/"]
GLOBS += ["*.py", "*.log  ", "/x.py", "*/x.py", "[xy].*", "[!x].*", "?", "#z", r"\#z", "é d", "[a", "x.py\\", "", "/"]


def chosen():
    return set(choose_files(Path("/nowhere"), SecretValues([])).files)


def test_without_a_repository_the_same_files_are_ignored_as_by_git(project, tmp_path):
    write(project, dict.fromkeys(FILES, ""))
    git(project, "init")
    sizes = set()
    for seed in range(40 * int(os.environ.get("PROPERTY_EXAMPLES_FACTOR", "1"))):
        draw = random.Random(seed)
        for folder in ("", "a/", "a/b/"):
            lines = [draw.choice(["", "!"]) + glob for glob in draw.sample(GLOBS, 5)]
            text = draw.choice(["", "\ufeff"]) + draw.choice(["\n", "\r\n"]).join(lines)
            (project / folder / ".gitignore").write_bytes(text.encode())
        expected = {str(path) for path in list_with_git(Path(), "--others", "--exclude-per-directory=.gitignore")}
        (project / ".git").rename(tmp_path / "away")
        assert chosen() == expected, f"seed {seed}"
        (tmp_path / "away").rename(project / ".git")
        sizes.add(len(expected))
    assert len(sizes) > 10


def test_without_the_git_program_the_repositorys_files_count(project, monkeypatch):
    write(project, {".gitignore": "*.log\n/sub/data", "sub/a.py": "", "sub/a.log": "", "sub/data/a": ""})
    git(project, "init")
    monkeypatch.setenv("PATH", "/nowhere")
    assert chosen() == {".gitignore", "sub/a.py"}
    monkeypatch.chdir("sub")
    assert chosen() == {"a.py"}
