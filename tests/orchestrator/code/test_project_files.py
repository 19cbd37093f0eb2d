import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from isosweep.code.project_files import choose_files
from isosweep.code.secret_values import SecretValues
from isosweep.errors import InputError
from isosweep.operations.backup import back_up
from support.folders import git, write

RELEASED = Path(__file__).parents[2] / "released"
CLUTTER = ["env/pyvenv.cfg", "env/lib/a.py", "wandb/run/x", "pkg/__pycache__/a.pyc", "state/agent.token", "report.html"]


def chosen(project):
    return choose_files(project / "state", SecretValues.of_launcher(project / "state"))


def test_git_decides_with_uncommitted_work_and_a_repository_inside(project):
    files = ["tracked.log", "gone.py", "new é.py", "data/big", "other.log", "sub/a.py", "sub/b.tmp", *CLUTTER]
    write(project, dict.fromkeys(files, "x") | {".gitignore": "*.log\ndata/\n", "sub/.gitignore": "*.tmp"})
    git(project / "sub", "init")
    git(project, "init")
    git(project, "add", "--force", "tracked.log", "gone.py")
    (project / "gone.py").unlink()
    found = chosen(project)
    assert set(found.files) == {".gitignore", "tracked.log", "new é.py", "sub/a.py", "sub/.gitignore"}
    assert set(found.ignored) == {"data", "other.log", "sub/b.tmp", "env", "wandb"}


@pytest.mark.parametrize("is_ignored_by_outer_repository", [False, True])
def test_without_git_the_folder_is_taken(project, is_ignored_by_outer_repository):
    write(project, dict.fromkeys(["train.py", "data/a", *CLUTTER], "x"))
    if is_ignored_by_outer_repository:
        git(write(project.parent, {".gitignore": "project/"}), "init")
    assert set(chosen(project).files) == {"train.py", "data/a"}


def test_files_named_like_secrets_and_their_backups_are_left_out(project):
    secrets = [".env", "conf/.env.local", "id_rsa", "a/key.PEM", ".aws/config", "hf_token.txt", ".env-prod"]
    secrets += [".env~", ".env.bak", ".env.swp", "#.env#", ".credentials.json.swp", ".netrc.swo", "a.key.orig"]
    harmless = [".env.example", ".env.example~", "tokenizer.json", "tokens.txt", "token.py", "keys.py", "train.py~"]
    write(project, dict.fromkeys([*secrets, *harmless], "x") | {"login.sh": f"wandb login {'1f' * 20}"})
    (project / "innocent").symlink_to(".env")
    (project / "also").symlink_to("login.sh")
    found = chosen(project)
    assert set(found.files) == set(harmless) and set(found.left_out) == {*secrets, "login.sh", "innocent", "also"}
    assert found.size == len(harmless)


def test_a_secret_in_a_files_name_is_neither_shipped_nor_listed(project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "made-up-value-17")
    write(project, {".gitignore": "*.csv", "a-made-up-value-17.txt": "", "made-up-value-17.csv": ""})
    found = chosen(project)
    assert list(found.files) == [".gitignore"] and "made-up" not in repr(found) and len(found.left_out) == 1


@pytest.mark.parametrize("is_tracked", [False, True])
def test_no_state_folder_backup_or_database_is_shipped(project, tmp_path, monkeypatch, is_tracked):
    releases = sorted(RELEASED.glob("*/state"))
    for number, state in enumerate(releases):
        shutil.copytree(state, project / f"old/{number}")
    monkeypatch.setenv("SWEEP_HOME", str(shutil.copytree(releases[-1], tmp_path / "home")))
    back_up(project / "monday", None)
    shutil.make_archive("tuesday", "gztar", project / "monday")
    shutil.copy(releases[0] / "sweeps.db", project / "results.bin")
    shutil.copy(releases[0] / "sweeps.db", write(project, {"src/a.py": ""}) / "src/sweeps.db")
    write(project, {"agent/projects/a/.isosweep-code.json": "", "robot/controller.json": '{"url": "a"}'})
    with closing(sqlite3.connect("labels.db")) as database:
        database.execute("CREATE TABLE labels (name)")
    if is_tracked:
        git(project, "init")
        git(project, "add", ".")
    found = chosen(project)
    assert set(found.files) == {"src/a.py", "robot/controller.json", "labels.db"}
    folders = {"monday", "agent", *(f"old/{number}" for number in range(len(releases)))}
    assert set(found.left_out) == {*folders, "tuesday.tar.gz", "results.bin", "src/sweeps.db"}
    monkeypatch.chdir("monday")
    with pytest.raises(InputError, match="state folder"):
        chosen(project)


@pytest.mark.parametrize("has_repository", [False, True])
def test_ignored_data_is_named_and_clutter_is_not(project, has_repository):
    files = ["data/a", "audio/a.wav", "audio/b.wav", "audio/list.txt", "a.log", ".idea/a", "a.egg-info/b", *CLUTTER]
    ignored = "data/\n*.wav\n*.log\n.idea\n*.egg-info\nenv\nwandb\n__pycache__\nstate"
    write(project, dict.fromkeys(files, "x") | {".gitignore": ignored})
    if has_repository:
        git(project, "init")
    assert chosen(project).describe()[1:] == [
        "Left out audio: only the files in it that are ignored. If trials need that, each agent needs its own.",
        "Left out data: it is ignored. If trials need that, each agent needs its own.",
    ]


def test_a_link_is_copied_only_if_what_it_leads_to_is_shipped(project):
    write(project, {"configs/a.yaml": "a", "../outside": "private"})
    for name, target in {
        "one": "configs/a.yaml",
        "all": "configs",
        "out": "../outside",
        "up": "..",
        "no": "no",
    }.items():
        (project / name).symlink_to(target)
    found = chosen(project)
    assert set(found.files) == {"configs/a.yaml", "one", "all/a.yaml"} and set(found.left_out) == {"out", "up", "no"}


def test_a_project_past_the_limit_is_refused_with_its_largest_part(project):
    with write(project, {"weights/a.bin": ""}).joinpath("weights/a.bin").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(InputError, match=r"at most 100 MiB.*weights/ \(1024.0 GiB\)"):
        chosen(project)
