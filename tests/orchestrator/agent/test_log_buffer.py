"""A trial's output on its way to the controller, and the part of it that explains a failure."""

import pytest

from isosweep.agent.log_buffer import LogBuffer
from isosweep.protocol.records import MAX_LOG_BYTES
from isosweep.trial import main

FLOOD = (b"x" * 1023 + b"\n") * (MAX_LOG_BYTES["log"] // 1024)


def whole_log(service):
    """Return the first trial's log, as the controller has it."""
    text = ""
    piece = service.operator.log("s", 0, 1, 0)
    while piece.text:
        text += piece.text
        piece = service.operator.log("s", 0, piece.attempt, piece.offset)
    return text


def test_a_log_arrives_in_order_without_secrets_and_keeps_its_end_past_the_limit(service, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    service.submit()
    log = LogBuffer(tmp_path / "output", service.agent, service.lease().token)
    with log.file.open("wb", buffering=0) as file:
        for piece in (b"caf\xc3\xa9 \xff\nthe key is " + b"k" * 20, b"k" * 20 + b"\n"):
            file.write(piece)
            log.flush()
        assert whole_log(service) == "café ?\nthe key is ***\n"
        file.write((b"x" * 1023 + b"\n") * 20_000 + b"last words")
    log.flush(is_last=True)
    text = whole_log(service)
    assert len(text) <= MAX_LOG_BYTES["log"] and "bytes are left out" in text and text.endswith("last words")


@pytest.mark.parametrize("flushes_meanwhile", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("one\n", "two\n", "one\n[sweep] note\ntwo\n"),
        ("one\nmade update", " 1\n", "one\n[sweep] note\nmade update 1\n"),
        ("\r10%\r20%", "\r30%\n", "\r10%\r\n[sweep] note\n20%\r30%\n"),
        ("the key is " + "k" * 20, "k" * 20 + "\n", "[sweep] note\nthe key is ***\n"),
    ],
    ids=["between lines", "in a line", "in a progress bar", "in a secret"],
)
def test_the_agents_line_never_lands_inside_the_trials(
    service, tmp_path, monkeypatch, flushes_meanwhile, before, after, expected
):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    service.submit()
    log = LogBuffer(tmp_path / "output", service.agent, service.lease().token)
    with log.file.open("ab", buffering=0) as file:
        file.write(before.encode())
        log.add("note")
        if flushes_meanwhile:
            log.flush()
            assert whole_log(service).endswith("[sweep] note\n")
        file.write(after.encode())
    log.flush(is_last=True)
    assert whole_log(service) == expected


def test_the_agents_lines_keep_their_places_in_a_log_whose_middle_is_left_out(service, tmp_path):
    service.submit()
    log = LogBuffer(tmp_path / "output", service.agent, service.lease().token)
    with log.file.open("ab", buffering=0) as file:
        for output, note in [(b"first\n", "early"), (FLOOD, "middle"), (FLOOD + b"late\n", "later"), (b"end", "error")]:
            file.write(output)
            log.trim()
            log.add(note)
    log.flush(is_last=True)
    text = whole_log(service)
    assert text.startswith("first\n[sweep] early\nxxx") and "[sweep] middle" not in text
    assert text.endswith("xxx\nlate\n[sweep] later\nend\n[sweep] error\n")


def test_a_trim_while_the_end_is_being_sent_loses_none_of_it(service, tmp_path):
    class TrimmingClient:
        def add_log(self, token, offset, piece, kind):
            service.agent.add_log(token, offset, piece, kind)
            if b"bytes are left out" in piece:
                log.trim()

    service.submit()
    log = LogBuffer(tmp_path / "output", TrimmingClient(), service.lease().token)
    log.file.write_bytes(FLOOD + FLOOD + b"last words\n")
    log.add("error")
    log.flush(is_last=True)
    assert whole_log(service).endswith("xxx\nlast words\n[sweep] error\n")


def test_the_kept_end_and_the_tail_start_at_a_line_and_so_hold_no_part_of_a_secret(service, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    service.submit()
    log = LogBuffer(tmp_path / "output", service.agent, service.lease().token)
    log.file.write_bytes(FLOOD + (b"k" * 40 + b"\n") * 10_000 + b"last words")
    log.flush(is_last=True)
    assert "k" not in whole_log(service) and whole_log(service).endswith("***\nlast words")
    assert "k" not in log.tail() and log.tail().startswith("***\n")


def test_the_tail_keeps_the_users_frames_and_drops_those_that_every_trial_has(tmp_path):
    log = LogBuffer(tmp_path / "output", client=None, token="")
    users_part = '  File "/project/model.py", line 3, in training_step\n    1 / 0\nZeroDivisionError'
    log.file.write_text(
        f'  File "{main.__file__}", line 1, in main\n    run()\n'
        '  File "/site-packages/lightning/pytorch/trainer.py", line 2, in fit\n    step()\n    ^^^^^^\n'
        f"{users_part}\n"
    )
    log.add("a line of the agent's")
    assert log.tail() == users_part.strip()
