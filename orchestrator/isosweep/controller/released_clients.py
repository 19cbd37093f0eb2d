"""Rewords the controller's answers for clients of version 0.1.0, which refuse a state or a key that they do not know.

To them a paused trial is queued, and `freeze_thaw` is `bayes`.
"""

from typing import Annotated, Any, TypeVar, cast

from fastapi import Depends, Request
from pydantic import BaseModel

from isosweep.protocol.records import PAUSING_HEADER, SweepStatus, TrialRecord
from isosweep.sweepfile import features
from isosweep.sweepfile.schema import Sweep

T = TypeVar("T")


class ClientVersion:
    """Fits answers to the client that has sent a request."""

    def __init__(self, request: Request) -> None:
        self._knows_paused = PAUSING_HEADER in request.headers

    def fit(self, answer: T) -> T:
        """Return a message, or a list of them, as that client can read it."""
        return answer if self._knows_paused else cast(T, _reworded(answer))


Client = Annotated[ClientVersion, Depends()]


def _reworded(value: Any) -> Any:
    if isinstance(value, list):
        return [_reworded(item) for item in value]
    if isinstance(value, TrialRecord):
        return value.model_copy(update={"state": "queued"}) if value.state == "paused" else value
    if isinstance(value, Sweep):
        value = value.for_trial()
        method = "bayes" if value.method == "freeze_thaw" else value.method
        released = {key: features.without_new_keys(getattr(value, key)) for key in ("limits", "training")}
        return features.without_new_keys(value).model_copy(update={"method": method, **released})
    if isinstance(value, SweepStatus):
        counts = dict(value.counts)
        counts["queued"] += counts.pop("paused")
        return value.model_copy(update={"counts": counts})
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _reworded(field) for name, field in value})
    return value
