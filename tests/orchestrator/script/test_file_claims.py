"""Whose a file of weights is, once a script has saved it in a folder that trials share."""

import multiprocessing
from collections import OrderedDict

import pytest
import torch

from isosweep.script.own_files.owner import Owner
from isosweep.script.own_files.searches import is_named_by_user
from isosweep.script.own_files.weights_files import Content, file_holds_weights, holds_weights


@pytest.fixture
def trial(tmp_path):
    def make(name, sweep="first", program="train.py"):
        return Owner(name, sweep, program, str(tmp_path / "private"), str(tmp_path / "claims"), started_at=0)

    return make


def save(owner, path):
    with owner.saving(path, Content.TRAINED_MODEL) as target:
        target.write_text(owner.name)


def sees(owner, path):
    return owner.file_to_read(path, only_looks=True).exists()


def test_trials_that_create_one_file_at_the_same_instant_each_keep_their_own(trial, tmp_path):
    owners, path = [trial(f"trial-{number}") for number in range(8)], tmp_path / "net.pt"
    context = multiprocessing.get_context("fork")
    all_have_chosen = context.Barrier(len(owners))

    def save_together(owner):
        with owner.saving(path, Content.TRAINED_MODEL) as target:
            all_have_chosen.wait()
            target.write_text(owner.name)

    processes = [context.Process(target=save_together, args=[owner]) for owner in owners]
    for act in (context.Process.start, context.Process.join):
        for process in processes:
            act(process)
    assert [owner.file_to_read(path).read_text() for owner in owners] == [owner.name for owner in owners]


def test_each_process_of_a_trial_finds_its_file_and_no_other_trial_does(trial, tmp_path):
    path = tmp_path / "net.pt"
    for name in ("trial-0", "trial-0", "trial-1"):
        save(trial(name), path)
    assert path.read_text() == "trial-0"
    assert [trial(name).file_to_read(path).read_text() for name in ("trial-0", "trial-1")] == ["trial-0", "trial-1"]
    assert not sees(trial("trial-2"), path)


def test_a_file_that_is_being_saved_again_stays_hidden(trial, tmp_path):
    owner, path = trial("trial-0"), tmp_path / "net.pt"
    save(owner, path)
    with owner.saving(path, Content.TRAINED_MODEL) as target:
        target.write_text("half of it")
        assert not sees(trial("trial-1"), path)


def test_a_file_that_the_user_has_replaced_is_the_users(trial, tmp_path):
    path = tmp_path / "model.pt"
    save(trial("trial-0"), path)
    path.write_text("the user's pretrained model")
    assert sees(trial("trial-1"), path)
    save(trial("trial-0"), path)
    assert path.read_text() == "the user's pretrained model"


def test_a_path_whose_file_was_deleted_is_free_again(trial, tmp_path):
    path = tmp_path / "model.pt"
    save(trial("trial-0"), path)
    path.unlink()
    save(trial("trial-1"), path)
    assert path.read_text() == "trial-1"


@pytest.mark.parametrize(
    ("program", "argument", "is_seen"),
    [
        ("train.py", "--lr=1", False),
        ("train.py", "--start=pretrained_last.pt", False),
        ("train.py", "--start=base/last.pt", False),
        ("train.py", "--start=out/last.pt", True),
        ("train.py", "last.pt", True),
        ("train.py", '{"start": "out/last.pt"}', True),
        ("train.py", "--output_dir=out", False),
        ("train.py", "--init_from=out", True),
        ("fine_tune.py", "--lr=1", True),
    ],
)
def test_an_earlier_sweeps_model_is_hidden_from_its_program_unless_it_is_named(
    trial, tmp_path, monkeypatch, program, argument, is_seen
):
    path = tmp_path / "out/last.pt"
    path.parent.mkdir()
    save(trial("trial-0"), path)
    monkeypatch.setattr("sys.argv", [program, argument])
    assert trial("trial-1", "second", program).file_to_read(path).exists() == is_seen


def test_claims_follow_a_folder_that_is_renamed(trial, tmp_path):
    owner, draft, final = trial("trial-0"), tmp_path / "draft", tmp_path / "step2"
    draft.mkdir()
    save(owner, draft / "model.pt")
    owner.file_claims.move(draft, draft.rename(final))
    assert sees(owner, final / "model.pt") and not sees(trial("trial-1"), final / "model.pt")


def test_weights_that_were_written_twice_through_open_are_claimed_until_the_user_replaces_them(trial, tmp_path):
    owner, path = trial("trial-0"), tmp_path / "last.pt"
    for epoch in "12":
        owner.file_to_replace(path).write_text(epoch)
    owner.file_claims.finish_all()
    assert not sees(trial("trial-1"), path)
    path.write_text("the user's")
    assert sees(trial("trial-1"), path)


def test_a_name_with_an_equals_sign_can_be_named(monkeypatch):
    for arguments in (["--init=ck/epoch=1-step=4.ckpt"], ["--init", "ck/epoch=1-step=4.ckpt"]):
        monkeypatch.setattr("sys.argv", ["train.py", *arguments])
        assert is_named_by_user("/project/ck/epoch=1-step=4.ckpt") and not is_named_by_user("/project/ck/4.ckpt")


def test_models_are_told_from_caches_of_data(tmp_path):
    layer = torch.nn.Linear(1, 1)
    copied = {name: tensor.clone() for name, tensor in torch.nn.Sequential(layer).state_dict().items()}
    optimizer = torch.optim.SGD(layer.parameters()).state_dict()
    models = [layer, layer.state_dict(), copied, optimizer, {"epoch": 1, "nets": [layer.state_dict()]}, (3, copied)]
    rows = torch.ones(2)
    caches = [
        rows,
        [rows] * 100,
        {"x": rows, "weight": rows, "edge_weight": rows},
        OrderedDict(clip_metadata=rows),
        {1: "a"},
        None,
    ]
    assert all(map(holds_weights, models)) and not any(map(holds_weights, caches))

    def is_model_once_saved(saved):
        torch.save(saved, tmp_path / "saved.pt")
        return file_holds_weights(str(tmp_path / "saved.pt"))

    assert all(map(is_model_once_saved, models[1:])) and not any(map(is_model_once_saved, caches))
