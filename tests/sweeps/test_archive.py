"""Checkpoints and logs at the controller."""

import pytest

from isosweep.agent.log_buffer import LogBuffer
from isosweep.client.connection import NotStored
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Outcome
from isosweep.protocol.records import MAX_LOG_BYTES
from isosweep.remote_checkpoints import UrlStore
from support.service import checkpoint


def stored(service):
    return sorted(path.read_bytes() for path in (service.home.home / "checkpoints").rglob("*") if path.is_file())


def whole_log(service):
    piece, text = service.operator.log("s", 0, 1, 0), ""
    while piece.text:
        text += piece.text
        piece = service.operator.log("s", 0, piece.attempt, piece.offset)
    return text


def test_two_points_to_resume_from_and_the_best_weights_are_kept(service):
    service.submit(run_cap=1)
    held = service.lease()
    for updates in range(1, 6):
        service.upload(held, updates, b"%d" % updates, is_result=updates < 3)
    assert stored(service) == [b"2", b"4", b"5"]
    service.agent.finish(held.token, Outcome(state="released"))
    again = service.lease()
    assert b"".join(service.agent.checkpoint(again.token, again.holdings.checkpoints[-1].name)) == b"5"
    service.upload(again, 5, b"5 again")
    assert stored(service) == [b"2", b"4", b"5 again"]
    service.complete(again)
    assert stored(service) == [b"2"]


def test_only_the_three_best_trials_keep_their_weights(service):
    service.submit(run_cap=6)
    for value in (4, 1, 5, 3, 2):
        service.upload(held := service.lease(), 9, b"%d" % value, resumable=False, is_result=True)
        service.complete(held, value)
    service.upload(held := service.lease(), 1, b"of a failure")
    service.fail(held)
    assert stored(service) == [b"1", b"2", b"3"]


@pytest.mark.parametrize("sent", [b"weight", b"weighta", b"weights and more"])
def test_a_torn_or_altered_upload_is_refused_and_leaves_the_last_good_one(service, sent):
    service.submit()
    service.upload(held := service.lease(), 1, b"good")
    with pytest.raises(InputError, match=r"checksum|longer"):
        service.agent.upload(held.token, checkpoint(held, 2, b"weights"), [sent])
    assert stored(service) == [b"good"]


def test_one_that_cannot_fit_on_the_disk_is_refused_before_it_is_read(service):
    service.submit()
    huge = checkpoint(held := service.lease(), 1, b"").model_copy(update={"size": 2**60})
    with pytest.raises(NotStored, match="No space left"):
        service.agent.upload(held.token, huge, [b""])


def test_a_log_arrives_in_order_without_secrets_and_keeps_its_end_past_the_limit(service, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    service.submit()
    logbook = LogBuffer(tmp_path / "output", service.agent, service.lease().token)
    with logbook.file.open("wb", buffering=0) as file:
        for piece in (b"caf\xc3\xa9 \xff\nthe key is " + b"k" * 20, b"k" * 20 + b"\n"):
            file.write(piece)
            logbook.ship()
        assert whole_log(service) == "café ?\nthe key is ***\n"
        file.write((b"x" * 1023 + b"\n") * 20_000 + b"last words")
    logbook.ship(is_last=True)
    text = whole_log(service)
    assert len(text) <= MAX_LOG_BYTES["log"] and "bytes are left out" in text and text.endswith("last words")


def test_at_a_sweeps_own_url_a_late_agent_deletes_nothing_of_a_later_attempt(service, tmp_path):
    service.submit(training={"budget": {"updates": 1}, "checkpoint_url": str(tmp_path / "shelf")})
    held, file = service.lease(), tmp_path / "file"
    file.write_bytes(b"weights")
    for name in ("attempt1-update1.ckpt", "attempt1-update2.ckpt", "attempt2-update3.ckpt"):
        UrlStore(held.holdings).put(file, name)
    (holdings,) = service.agent.register(held.token, checkpoint(held, 2, b"weights")).untidy
    UrlStore(holdings).tidy()
    left = sorted(path.name for path in (tmp_path / "shelf").rglob("*.ckpt"))
    assert left == ["attempt1-update2.ckpt", "attempt2-update3.ckpt"]
