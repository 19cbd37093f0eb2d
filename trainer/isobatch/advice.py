"""Holds the words in which the core's messages give advice, which each framework's adapter chooses for itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Advice:
    """Says how a script of one framework does what a message advises. The defaults are those of a plain loop."""

    between_updates: str = "the loop, after the optimizer's step"
    """Where code belongs that must run once for each update. It completes "move it to"."""
    mergeable_log: str = "log a sum or a mean over the rows"
    """How to log a value so that it can be merged from micro-batches."""
    bf16: str = "torch.autocast with bfloat16"
    """The setting that turns on mixed precision."""
    tf32: str = "torch.backends.cuda.matmul.allow_tf32"
    """The setting that turns on TF32."""
