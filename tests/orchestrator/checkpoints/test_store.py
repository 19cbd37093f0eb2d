"""What every checkpoint store must do, and what the controller keeps in its own."""

import hashlib
from functools import partial

import fsspec
import pytest

from isosweep.checkpoints.remote import open_store
from isosweep.checkpoints.store import CorruptCheckpointError, FolderStore
from isosweep.client.errors import NotStored
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Outcome
from isosweep.protocol.records import Checkpoint
from isosweep.storage.database import Database
from support.service import Service, checkpoint

WEIGHTS = bytes(range(256)) * 10_000  # This takes several chunks.


@pytest.fixture(params=["folder", "file URL", "S3", "controller"])
def store_and_run_id(request, tmp_path, monkeypatch):
    """Yield each kind of store, empty, with the run id of a trial that may use it."""
    if request.param == "folder":
        yield FolderStore(tmp_path / "state"), "ab"
    elif request.param == "file URL":
        yield open_store(f"file://{tmp_path}/store", download=None), "ab"
    elif request.param == "S3":
        s3 = request.getfixturevalue("s3")
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        s3.client.create_bucket(Bucket="bucket")
        yield open_store("s3://bucket/sweeps", download=None), "ab"
    else:
        monkeypatch.setenv("WANDB_MODE", "offline")
        with Service(tmp_path, Database(str(tmp_path / "sweeps.db"))) as service:
            service.submit()
            assignment = service.lease()
            download = partial(service.agent.checkpoint, assignment.token)
            upload = partial(service.agent.upload, assignment.token)
            yield open_store(None, download, upload), assignment.checkpoints.folder


# The controller deletes its checkpoints itself, and lets no client do so.
stores_that_delete = pytest.mark.parametrize("store_and_run_id", ["folder", "file URL", "S3"], indirect=True)


@pytest.fixture
def put(store_and_run_id, tmp_path):
    """Return a function that stores some bytes as a checkpoint, and returns its record."""
    store, own_run_id = store_and_run_id

    def put(data, attempt=1, updates=1, run_id=own_run_id):
        sha256 = hashlib.sha256(data).hexdigest()
        record = Checkpoint(
            attempt=attempt, updates=updates, size=len(data), sha256=sha256, resumable=True, is_result=False
        )
        (tmp_path / "source").write_bytes(data)
        store.put(run_id, record, tmp_path / "source")
        return record

    return put


def test_what_was_put_last_is_read_and_downloaded(store_and_run_id, put, tmp_path):
    store, run_id = store_and_run_id
    put(b"an earlier file of the same name")
    record = put(WEIGHTS)
    assert b"".join(store.read(run_id, record)) == WEIGHTS
    store.download(run_id, record, tmp_path / "target")
    assert (tmp_path / "target").read_bytes() == WEIGHTS


def test_a_missing_damaged_or_cancelled_download_leaves_no_file(store_and_run_id, put, tmp_path):
    def cancel():
        raise KeyboardInterrupt

    store, run_id = store_and_run_id
    record = put(WEIGHTS)
    missing = record.model_copy(update={"updates": 2})
    damaged = record.model_copy(update={"sha256": "0" * 64})
    target = tmp_path / "downloads" / "target"
    target.parent.mkdir()
    with pytest.raises(FileNotFoundError):
        list(store.read(run_id, missing))
    with pytest.raises(CorruptCheckpointError, match="update 2 is missing"):
        store.download(run_id, missing, target)
    with pytest.raises(CorruptCheckpointError, match="update 1 is damaged"):
        store.download(run_id, damaged, target)
    with pytest.raises(KeyboardInterrupt):
        store.download(run_id, record, target, on_chunk=cancel)
    assert not list(target.parent.iterdir())


def test_deleting_the_unlisted_spares_the_listed(store_and_run_id, put):
    store, run_id = store_and_run_id
    store.delete_unlisted(run_id, keep=[])
    put(b"old", updates=1)
    kept = put(b"new", updates=2)
    store.delete_unlisted(run_id, keep=[kept])
    assert set(store.list(run_id)) <= {kept.name}
    assert b"".join(store.read(run_id, kept)) == b"new"


@stores_that_delete
def test_files_are_listed_and_deleted_by_trial_and_by_attempt(store_and_run_id, put):
    store, run_id = store_and_run_id
    assert store.list(run_id) == []
    first, second, later = (put(b"x", attempt, updates) for attempt, updates in [(1, 1), (1, 2), (2, 3)])
    of_another_trial = put(b"x", run_id="cd")
    assert store.list(run_id) == [first.name, second.name, later.name]
    for _ in range(2):
        store.delete(run_id, first.name)
    assert store.list(run_id) == [second.name, later.name]
    store.delete_unlisted(run_id, keep=[], last_attempt=1)
    assert store.list(run_id) == [later.name]
    store.delete_unlisted(run_id, keep=[])
    assert store.list(run_id) == []
    assert store.list("cd") == [of_another_trial.name]


def test_only_a_databases_own_controller_deletes_its_partial_uploads(tmp_path):
    record = Checkpoint(attempt=1, updates=1, size=1, sha256="0" * 64, resumable=True, is_result=False)
    with FolderStore(tmp_path, "one").receiving(record) as upload:
        FolderStore(tmp_path, "another").delete_partial_uploads()
        assert upload.path.exists()
        assert FolderStore(tmp_path).run_ids() == set()
        FolderStore(tmp_path, "one").delete_partial_uploads()
        assert not upload.path.exists()


def stored(service):
    """Return the contents of all files in the controller's checkpoint folder."""
    return sorted(path.read_bytes() for path in (service.home.home / "checkpoints").rglob("*") if path.is_file())


def test_two_checkpoints_to_resume_from_and_the_best_weights_are_kept(service):
    service.submit(run_cap=1)
    assignment = service.lease()
    for updates in range(1, 6):
        service.upload(assignment, updates, b"%d" % updates, is_result=updates < 3)
    assert stored(service) == [b"2", b"4", b"5"]
    service.agent.finish(assignment.token, Outcome(state="released"))
    again = service.lease()
    assert b"".join(service.agent.checkpoint(again.token, again.checkpoints.checkpoints[-1].name)) == b"5"
    service.upload(again, 5, b"5 again")
    assert stored(service) == [b"2", b"4", b"5 again"]
    service.complete(again)
    assert stored(service) == [b"2"]


def test_only_the_three_best_trials_keep_their_weights(service):
    service.submit(run_cap=6)
    for value in (4, 1, 5, 3, 2):
        assignment = service.lease()
        service.upload(assignment, 9, b"%d" % value, resumable=False, is_result=True)
        service.complete(assignment, value)
    assignment = service.lease()
    service.upload(assignment, 1, b"of a failure")
    service.fail(assignment)
    assert stored(service) == [b"1", b"2", b"3"]


@pytest.mark.parametrize("sent", [b"weight", b"weighta", b"weights and more"])
def test_a_torn_or_altered_upload_is_refused_and_leaves_the_last_good_one(service, sent):
    service.submit()
    assignment = service.lease()
    service.upload(assignment, 1, b"good")
    with pytest.raises(InputError, match=r"checksum|longer"):
        service.agent.upload(assignment.token, checkpoint(assignment, 2, b"weights"), [sent])
    assert stored(service) == [b"good"]


def test_one_that_cannot_fit_on_the_disk_is_refused_before_it_is_read(service):
    service.submit()
    assignment = service.lease()
    huge = checkpoint(assignment, 1, b"").model_copy(update={"size": 2**60})
    with pytest.raises(NotStored, match="No space left"):
        service.agent.upload(assignment.token, huge, [b""])


def test_a_controller_that_starts_deletes_what_the_last_one_left_over(service):
    service.submit()
    assignment = service.lease()
    service.upload(assignment, 1, b"good")
    root = service.home.home / "checkpoints"
    (incoming,) = root.glob("incoming-*")
    (incoming / "partial").write_bytes(b"half")
    (root / assignment.checkpoints.folder / "attempt1-update2.ckpt").write_bytes(b"never recorded")
    service.restart()
    assert stored(service) == [b"good"]
