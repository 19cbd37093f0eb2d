import pytest

from isosweep.code.project_files import choose_files
from isosweep.errors import InputError
from support.folders import git, write

CLUTTER = ["env/pyvenv.cfg", "env/lib/a.py", "wandb/run/x", "pkg/__pycache__/a.pyc", "state/agent.token", "report.html"]


def chosen(project):
    return choose_files(project / "state")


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


def test_secrets_are_left_out_and_named_and_their_lookalikes_are_not(project):
    secrets = dict.fromkeys([".env", "conf/.env.local", "id_rsa", "a/key.PEM", ".aws/config", "hf_token.txt"], "x")
    secrets |= {
        "notes.txt": "\n-----BEGIN RSA PRIVATE KEY-----\n" + "A" * 64,
        "login.py": f"wandb.login(key='{'1f' * 20}')",
        "run.sh": f"export WANDB_API_KEY={'1f' * 20}",
    }
    harmless = dict.fromkeys([".env.example", "tokenizer.json", "tokens.txt", "token.py", "keys.py"], "x")
    harmless |= {"a.py": "api_key = os.environ['WANDB_API_KEY']", "b.py": f"revision = '{'1f' * 20}'"}
    write(project, secrets | harmless)
    (project / "innocent").symlink_to(".env")
    found = chosen(project)
    assert set(found.files) == set(harmless) and set(found.left_out) == {*secrets, "innocent"}
    assert "Left out notes.txt: its line 2 looks like a secret key." in found.describe()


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
