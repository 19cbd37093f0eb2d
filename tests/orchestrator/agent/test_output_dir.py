"""Checks what the folder of `sweep train --output` keeps, and which folders are refused."""

import json
import zipfile

import pytest

from isosweep.agent.output_dir import OutputDir
from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import TrialRecord
from isosweep.trial.messages import Saved
from support.service import sweep


def opened(path, x=0.5, **training):
    return OutputDir(path, sweep(training={"budget": {"updates": 9}, **training}), {"x": x})


def save(folder, work_dir, updates, resumable=True, is_result=False):
    with zipfile.ZipFile(work_dir / "new", "w") as archive:
        archive.writestr("weights", f"of update {updates}")
    folder.keep(Saved(work_dir / "new", updates, resumable, is_result))


def test_it_keeps_two_checkpoints_and_the_best_and_passes_over_a_damaged_one(tmp_path):
    folder = opened(tmp_path)
    with folder.claimed() as work_dir:
        for updates in (2, 4, 10):
            save(folder, work_dir, updates, is_result=updates == 2)
        with pytest.raises(SweepError, match="was not written"):
            folder.finish(TrialRecord(number=0, state="complete", params={}))
    assert {file.name for file in tmp_path.glob("**/*.ckpt")} == {"best.ckpt", "update4.ckpt", "update10.ckpt"}

    latest = tmp_path / "checkpoints" / "update10.ckpt"
    latest.write_bytes(latest.read_bytes().replace(b"of update 10", b"of update 11"))
    again, warnings = opened(tmp_path, devices=4), []
    with again.claimed() as work_dir:
        assert again.latest_checkpoint(work_dir / "start", warnings.append)[1] == 4 and "damaged" in warnings[0]
        assert (again.run.run_id, again.run.attempts) == (folder.run.run_id, 2)


def test_a_folder_of_another_run_or_in_use_is_refused_and_left_alone(tmp_path):
    with opened(tmp_path).claimed(), pytest.raises(InputError, match="Another `sweep train`"):
        opened(tmp_path).claimed().__enter__()
    with pytest.raises(InputError, match=r"parameters.x was 0.5 and is now 0.6; training.tf32 was False"):
        opened(tmp_path, x=0.6, tf32=True)

    record = tmp_path / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="newer isosweep"):
        opened(tmp_path)
    record.write_text("")
    with pytest.raises(InputError, match="cannot be read"):
        opened(tmp_path)
    record.rename(tmp_path / "final.ckpt")
    with pytest.raises(InputError, match="has weights"):
        opened(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        opened(tmp_path / "final.ckpt")
