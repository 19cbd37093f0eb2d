"""Checkpoints at a sweep's own URL, which several agents use at once."""

import fsspec
import pytest

from isosweep.checkpoints.remote import FsspecStore, delete_unlisted_at_urls
from isosweep.checkpoints.store import StoreError
from isosweep.protocol.records import Checkpoint
from support.service import checkpoint


def record(attempt, updates):
    """Return a checkpoint's record, of which only the name matters."""
    return Checkpoint(attempt=attempt, updates=updates, size=5, sha256="0" * 64, resumable=True, is_result=False)


def test_a_late_agent_deletes_nothing_of_a_later_attempt(service, tmp_path):
    url = str(tmp_path / "store")
    service.submit(training={"budget": {"updates": 1}, "checkpoint_url": url})
    assignment = service.lease()
    file = tmp_path / "file"
    file.write_bytes(b"weights")
    for attempt, updates in [(1, 1), (1, 2), (2, 3)]:
        FsspecStore(url).put(assignment.checkpoints.folder, record(attempt, updates), file)
    receipt = service.agent.register(assignment.token, checkpoint(assignment, 2, b"weights"))
    assert len(receipt.folders_to_clean) == 1
    delete_unlisted_at_urls(receipt.folders_to_clean)
    left = sorted(path.name for path in (tmp_path / "store").rglob("*.ckpt"))
    assert left == ["attempt1-update2.ckpt", "attempt2-update3.ckpt"]


def test_another_agents_checkpoint_is_seen_after_a_listing_and_no_bucket_is_made(s3, tmp_path, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    store = FsspecStore("s3://bucket/sweeps")
    file = tmp_path / "file"
    file.write_bytes(b"first")
    s3.client.create_bucket(Bucket="bucket")
    store.put("ab", record(1, 1), file)
    store.delete_unlisted("ab", keep=[record(1, 1)], last_attempt=1)
    s3.client.put_object(Bucket="bucket", Key="sweeps/ab/attempt2-update2.ckpt", Body=b"second")
    assert b"".join(store.read("ab", record(2, 2))) == b"second"

    with pytest.raises(StoreError, match="there is no bucket absent"):
        FsspecStore("s3://absent/sweeps").put("ab", record(1, 1), file)
    assert s3.buckets() == ["bucket"]
