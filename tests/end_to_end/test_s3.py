"""`training.checkpoint_url` on moto's S3 server."""

import fsspec
import pytest

from isosweep.checkpoints.remote import FsspecStore, StoreError
from isosweep.protocol.records import Checkpoint
from support.proxy import Proxy
from support.shell import eventually

TWINS = {"lr": {"value": 0.01}, "twice": {"values": [1, 2]}}
ON_S3 = {"checkpoint_url": "s3://bucket/sweeps"}


def test_another_agents_checkpoint_is_seen_after_a_cleanup_and_no_bucket_is_made(s3, tmp_path, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    point = Checkpoint(attempt=1, updates=1, size=5, sha256="0" * 64, resumable=True, is_result=False)
    later = point.model_copy(update={"attempt": 2, "updates": 2})
    store = FsspecStore("s3://bucket/sweeps")
    (file := tmp_path / "file").write_bytes(b"first")
    s3.client.create_bucket(Bucket="bucket")
    store.put("ab", point, file)
    store.delete_unlisted("ab", keep=[point], last_attempt=1)
    s3.client.put_object(Bucket="bucket", Key="sweeps/ab/attempt2-update2.ckpt", Body=b"second")
    assert b"".join(store.read("ab", later)) == b"second"

    with pytest.raises(StoreError, match="there is no bucket absent"):
        FsspecStore("s3://absent/sweeps").put("ab", point, file)
    assert s3.buckets() == ["bucket"]


def test_a_launch_refuses_a_url_that_cannot_be_used(shell, s3):
    shell.env |= s3.env
    refusal = shell.run("launch", shell.toy_sweep(training=ON_S3), "--port=0", status=2, timeout=60).stderr
    assert "there is no bucket bucket. Create it" in refusal and not s3.buckets()
    file = shell.toy_sweep(training={"checkpoint_url": "toy.py/checkpoints"})
    assert "Cannot use checkpoint_url" in shell.run("launch", file, "--agents=1", "--port=0", status=2).stderr
    assert not (shell.home / "sweeps.db").exists()


@pytest.mark.long
def test_an_agent_that_cannot_use_the_url_trains_nothing(shell):
    file = shell.toy_sweep(training={"checkpoint_url": "${envvar:STORE}/checkpoints"})
    launch = shell.start("launch", file, "--port=0", "--run-cap=1")
    launch.wait_for("Agents that cannot use it take no trial")
    shell.start("agent", env={"STORE": "toy.py"}).wait_for("This agent is benched")
    assert not (shell.folder / "first-lr").exists()
    shell.run("agent", "--exit-when-done", env={"STORE": str(shell.folder / "store")})
    assert "Cannot use checkpoint_url" in launch.wait()


@pytest.mark.slow
def test_failed_uploads_are_retried_and_a_stopped_agents_trial_resumes_from_them(shell, s3):
    s3.client.create_bucket(Bucket="bucket")
    (shell.folder / "hold").touch()
    with Proxy(s3.url) as proxy:
        shell.env |= s3.env | {"AWS_ENDPOINT_URL": proxy.url, "SWEEP_LEASE_SECONDS": "5", "WANDB_MODE": "disabled"}
        proxy.fault = lambda method, path: "403" if method == "PUT" and ".ckpt" in path and proxy.refused < 2 else None
        launch, doomed = shell.start("launch", shell.toy_sweep(TWINS, ON_S3), "--port=0"), shell.start("agent")
        eventually(lambda: [key for key in s3.keys("bucket") if key.endswith("update2.ckpt")], 60)
        launch.wait_for("is tried again")
        eventually((shell.folder / "held").exists)
        doomed.process.terminate()
        doomed.wait()
        (shell.folder / "hold").unlink()
        assert "resumed from update 2" in shell.run("agent", "--exit-when-done").stdout
        launch.wait()
        shell.run("best", "--checkpoint=best.ckpt")
    disturbed, undisturbed = shell.json("trials")
    assert disturbed["value"] == undisturbed["value"]
    assert sorted(key.rpartition("/")[2] for key in s3.keys("bucket")) == [
        "attempt1-update6.ckpt",
        "attempt2-update6.ckpt",
    ]
