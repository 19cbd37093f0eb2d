"""Lists all that a sweep's trial uses of this adapter and of the core. Any change needs a new `isobatch.PROTOCOL`."""

from isobatch.adapters.huggingface.checkpoints import write as write_checkpoint
from isobatch.adapters.huggingface.data_order import seeded_evaluation
from isobatch.adapters.huggingface.resume import TrainerResume
from isobatch.adapters.huggingface.steps import Steps, adapt
from isobatch.calls.splitter import suspended
from isobatch.engine.status import audited_updates, describe_plan
from isobatch.options import SplitOptions

__all__ = [
    "SplitOptions",
    "Steps",
    "TrainerResume",
    "adapt",
    "audited_updates",
    "describe_plan",
    "seeded_evaluation",
    "suspended",
    "write_checkpoint",
]
