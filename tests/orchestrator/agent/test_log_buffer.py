"""A trial's output on its way to the controller, and the part of it that explains a failure."""

from isosweep.agent.log_buffer import LogBuffer
from isosweep.protocol.records import MAX_LOG_BYTES
from isosweep.trial import main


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
