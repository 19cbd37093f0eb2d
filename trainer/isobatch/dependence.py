"""Names the reasons why a step may give another result when it is run on micro-batches, and what a user can do."""

import traceback
from dataclasses import dataclass

from isobatch.advice import Advice

_MORE_MEMORY = "use a device with more memory, or a smaller batch."


@dataclass(frozen=True)
class Dependence:
    """Says why running the step on micro-batches is not exact."""

    cause: str
    fix: str = _MORE_MEMORY
    """What the user can do. It may name fields of an `Advice`, which `fix_for` fills in."""
    layer: str | None = None
    logged: tuple[str, ...] = ()
    """The names of the logged values that differ, if the gradient does not."""
    is_error: bool = False
    """Whether the step raised an error."""

    def __str__(self) -> str:
        return self.explain(Advice())

    def fix_for(self, advice: Advice) -> str:
        """Return the fix in one framework's words."""
        return self.fix.format(advice=advice)

    def explain(self, advice: Advice) -> str:
        """Return sentences with the cause and the fix."""
        where = f" The layer is {self.layer}." if self.layer else ""
        return f"Cause: {self.cause}.{where} Fix: {self.fix_for(advice)}"


class ModeRejected(Exception):
    """The present way of running the batch cannot be used.

    `dependence` is None if it only does not fit, and `shortage` may then say what takes the memory.
    """

    def __init__(self, dependence: Dependence | None = None, shortage: str = "") -> None:
        super().__init__(dependence, shortage)
        self.dependence = dependence
        self.shortage = shortage


class AuditFailed(ModeRejected):
    """Computing the update a second way gave another result."""


PERMUTES_ROWS = Dependence("the step permutes or samples rows, as mixup does")
GRADIENT_DIFFERS = Dependence("a layer or the loss mixes rows, or reads their positions or their padding")
KEEPS_CHANGING = Dependence("the step runs other code from one micro-batch or update to the next")
NOT_A_MEAN = Dependence("the loss is not made of sums and means over the rows")
OUTPUT_DIFFERS = Dependence("the step returns a value that cannot be joined from micro-batches")
UNKEYED_DRAW = Dependence(
    "the step draws from Python's generator, NumPy's, or a torch.Generator of its own",
    f"draw with torch's own generator or in the loader, or {_MORE_MEMORY}",
)
NATIVE_RANDOMNESS = Dependence(
    'randomness="native" draws for each micro-batch, so the result is the same only in distribution',
    "leave `randomness` out.",
)
CANNOT_BE_CHECKED = Dependence("no two rows fit together, so nothing shows that the step treats each by itself")
GROUP_DOES_NOT_FIT = Dependence("one BatchNorm group is larger than a micro-batch", "lower batch_norm_group.")


def audit_differs(name: str, error: float) -> Dependence:
    """Return the dependence that an audit has found in the tensor of that name, with that relative error."""
    return Dependence(f"computed a second way, {name} differs by {error:.1e}, so {GRADIENT_DIFFERS.cause}")


def failed_earlier(mode: str) -> Dependence:
    """Return the dependence of a mode that an audit had ruled out before the run was taken back."""
    return Dependence(f"the mode `{mode}` failed an audit in an earlier attempt")


def layer_differs(layer: str) -> Dependence:
    """Return the dependence of a layer whose output an audit has found to change with the cut."""
    return Dependence(f"computed by another cut, the output of {layer} differs", layer=layer)


def batch_norm(layer: str) -> Dependence:
    """Return the dependence of a BatchNorm layer that takes its statistics over all the rows that it is given."""
    fix = (
        "set batch_norm_group=N, which normalises fixed groups of N rows as training on several GPUs does, and needs "
        "the memory of only one group. Or keep the layer in eval mode."
    )
    return Dependence("BatchNorm normalises over the micro-batch", fix, layer)


def changes_state(path: str) -> Dependence:
    """Return the dependence of a step that changes a parameter, a buffer or an attribute."""
    fix = f"if that is your own code, move it to {{advice.between_updates}}. Otherwise {_MORE_MEMORY}"
    return Dependence(f"the step changes {path}, which would happen once for each micro-batch", fix)


def fails_on_part(error: Exception) -> Dependence:
    """Return the dependence of a step that raises an error when it, or one of its layers, is given a micro-batch."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return Dependence(f"on a micro-batch the step raises {type(error).__name__}: {error}{place}", is_error=True)


def logs_differ(names: tuple[str, ...]) -> Dependence:
    """Return the dependence of a step whose gradient is exact, but whose logged values are not."""
    fix = f"{{advice.mergeable_log}}, or {_MORE_MEMORY}"
    return Dependence(f"what is logged as {', '.join(names)} cannot be merged from micro-batches", fix, logged=names)


def mixes_rows_at(line: str) -> Dependence:
    """Return the dependence of a step that makes one row's value depend on other rows, at that file and line."""
    return Dependence(f"the step mixes rows at {line}")


def metrics_guess(names: tuple[str, ...]) -> Dependence:
    """Return the dependence of torchmetrics that decide anew for each call whether they were given logits."""
    cause = f"the metric {', '.join(names)} takes a micro-batch's logits for probabilities if all lie between 0 and 1"
    return Dependence(cause, "apply sigmoid or softmax before calling it.", logged=names)
