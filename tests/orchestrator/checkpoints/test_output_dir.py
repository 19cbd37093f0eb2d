"""Checks what the folder of `sweep train --output` keeps, and which folders are refused."""

import json
import zipfile

import pytest

from isosweep.checkpoints.output_dir import OutputDir
from isosweep.checkpoints.saved import Saved
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import Rollback
from isosweep.protocol.records import AuditMark, TrialRecord
from support.service import sweep


def opened(path, x=0.5, **training):
    return OutputDir(path, sweep(training={"budget": {"updates": 9}, **training}), {"x": x})


def save(folder, work_dir, updates, resumable=True, is_result=False, audited=None):
    with zipfile.ZipFile(work_dir / "new", "w") as archive:
        archive.writestr("weights", f"of update {updates}")
    mark = None if audited is None else AuditMark(checkpoint=audited, iterations=0)
    folder.keep(Saved(work_dir / "new", updates, resumable, is_result, audit_mark=mark))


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


@pytest.mark.parametrize(
    ("audited", "left", "best"), [(4, {"update4"}, 2), (10, {"update4", "update8", "update10"}, 6)]
)
def test_a_rollback_leaves_the_audited_checkpoints_and_their_best_also_in_a_folder_of_version_1(
    tmp_path, audited, left, best
):
    folder = opened(tmp_path)
    with folder.claimed() as work_dir:
        save(folder, work_dir, 2, is_result=True)
    record = tmp_path / "run.json"
    stored = json.loads(record.read_text())
    record.write_text(json.dumps({"version": 1} | {key: stored[key] for key in ("settings", "run_id", "attempts")}))

    folder = opened(tmp_path, require_exact=False)
    with folder.claimed() as work_dir:
        for updates in (4, 6, 8, 10):
            save(folder, work_dir, updates, is_result=updates == 6, audited=4)
        folder.roll_back(Rollback(audit_mark=AuditMark(checkpoint=audited, iterations=0), failed_modes=["step"]))
    assert {file.stem for file in tmp_path.glob("checkpoints/update*")} == left
    assert zipfile.Path(tmp_path / "best.ckpt", "weights").read_text() == f"of update {best}"
    run = opened(tmp_path).run
    assert (run.version, run.failed_modes) == (2, ["step"])


def test_a_folder_of_another_run_or_in_use_is_refused_and_left_alone(tmp_path):
    with opened(tmp_path).claimed(), pytest.raises(InputError, match="Another `sweep train`"):
        opened(tmp_path).claimed().__enter__()
    with pytest.raises(InputError, match=r"parameters.x was 0.5 and is now 0.6; training.tf32 was False"):
        opened(tmp_path, x=0.6, tf32=True)

    record = tmp_path / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 3}))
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
