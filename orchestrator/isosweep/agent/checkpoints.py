"""Fetching a trial's checkpoint and sending its new ones, through the controller or the sweep's own URL."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from isosweep.agent.context import Context
from isosweep.client.connection import LeaseLost
from isosweep.protocol.agents import Assignment, Receipt
from isosweep.protocol.records import Checkpoint
from isosweep.shelf import CHUNK, Damaged, Shelf, receive
from isosweep.trial.channel import Saved


def fetch(
    context: Context, assignment: Assignment, target: Path, check: Callable[[], None], warn: Callable[[str], None]
) -> Checkpoint | None:
    """The latest that is whole. `check` is called as it arrives, and may raise to give up."""
    holdings = assignment.holdings

    def download(point: Checkpoint) -> None:
        through_controller = holdings.url is None
        chunks = (
            context.client.checkpoint(assignment.token, point.name)
            if through_controller
            else Shelf(holdings).read(point.name)
        )
        receive(_checking(chunks, check), point, target)

    for point in reversed([point for point in holdings.checkpoints if point.resumable]):
        try:
            context.patiently(partial(download, point))
        except Damaged as error:
            warn(f"Warning: trial {assignment.number}: {error} It goes on from an earlier point.")
        else:
            return point
    return None


def send(context: Context, assignment: Assignment, saved: Saved, check: Callable[[], None]) -> None:
    with saved.file.open("rb") as file:
        point = Checkpoint(
            attempt=assignment.attempt,
            updates=saved.updates,
            sha256=hashlib.file_digest(file, "sha256").hexdigest(),
            size=saved.file.stat().st_size,
            resumable=saved.resumable,
            is_result=saved.is_result,
        )
        if assignment.holdings.url is None:
            file.seek(0)
            context.client.upload(assignment.token, point, _checking(iter(lambda: file.read(CHUNK), b""), check))
            return
    shelf = Shelf(assignment.holdings)
    shelf.put(saved.file, point.name)
    try:
        tidy(context.client.register(assignment.token, point))
    except LeaseLost:
        shelf.remove(point.name)
        raise


def tidy(receipt: Receipt) -> None:
    for holdings in receipt.untidy:
        Shelf(holdings).tidy()


def _checking(chunks: Iterable[bytes], check: Callable[[], None]) -> Iterator[bytes]:
    for chunk in chunks:
        check()
        yield chunk
