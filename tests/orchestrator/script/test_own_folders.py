"""Where a trial's checkpoints go when a script names a folder that others use too."""

from pathlib import Path

from isosweep.script.own_files.owner import Owner
from support.folders import write

FIRST, SECOND = (Owner(name, "sweep", "train.py", "/nowhere", "/nowhere", 0) for name in ("trial-0-a", "trial-1-b"))


def folder_of(owner, path):
    return Path(owner.folder_in(str(path), "checkpoints", may_claim=True))


def test_a_folder_with_no_checkpoints_is_the_first_trials_and_others_get_subfolders(tmp_path):
    write(tmp_path, {"config.json": "{}"})
    folders = [folder_of(owner, tmp_path) for owner in (FIRST, SECOND, FIRST)]
    assert folders == [tmp_path, tmp_path / "trial-1-b", tmp_path]
    assert folder_of(SECOND, folders[1]) == folders[1]


def test_a_folder_with_the_users_checkpoints_is_no_trials(tmp_path):
    write(tmp_path, {"best.ckpt": "the user's"})
    assert folder_of(FIRST, tmp_path) == tmp_path / "trial-0-a"
    assert FIRST.file_to_write(tmp_path / "final.ckpt") == tmp_path / "trial-0-a/final.ckpt"
    assert SECOND.file_to_read(tmp_path / "best.ckpt").read_text() == "the user's"
    write(tmp_path, {"trial-0-a/best.ckpt": "its own", "trial-1-b/best.ckpt": "its own"})
    assert FIRST.file_to_read(tmp_path / "best.ckpt").read_text() == "its own"
    assert SECOND.file_to_read(tmp_path / "best.ckpt").read_text() == "the user's"  # It starts each fold from that.


def test_a_trial_does_not_find_the_checkpoint_of_another_in_its_sweep(tmp_path):
    write(folder_of(FIRST, tmp_path), {"last.ckpt": "the first's"})
    of_later_sweep = Owner("trial-0-c", "later", "train.py", "/nowhere", "/nowhere", 0)
    found = [owner.file_to_read(tmp_path / "last.ckpt").exists() for owner in (FIRST, SECOND, of_later_sweep)]
    assert found == [True, False, True]


def test_nor_does_a_script_that_looks_for_one_to_resume_from_find_that_of_an_earlier_sweep(tmp_path):
    write(folder_of(FIRST, tmp_path), {"last.ckpt": "the first's"})
    owners = [
        Owner("trial-0-c", "later", program, "/nowhere", "/nowhere", 0) for program in ("train.py", "fine_tune.py")
    ]
    assert [owner.file_to_read(tmp_path / "last.ckpt", only_looks=True).exists() for owner in owners] == [False, True]
