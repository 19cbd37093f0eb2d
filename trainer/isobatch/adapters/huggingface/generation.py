"""Runs the `generate` of a `prediction_step` on micro-batches, apart from the rest of that step.

Each row's tokens follow from that row alone, but a batch is as wide as its longest answer, and the core cannot join
outputs of different widths. So the step runs twice: first only as far as `generate`, and then with the whole batch's
tokens in its place.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from isobatch.adapters.huggingface.runtime import TrainerRun
from isobatch.batches.batch import Batch
from isobatch.patching import replaced
from isobatch.runtime import Step


class _Generated(BaseException):
    """Ends a step once it has generated. It is no `Exception`, so that the step's own handlers let it pass."""

    def __init__(self, tokens: Any, padding: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.padding = padding


def generate_in_parts(run: TrainerRun, predict: Callable[[Any], Any], inputs: Any, step: Step) -> Tensor | None:
    """Return what the first `generate` in `predict(inputs)` would, on every rank, with an axis for a row's answers.

    Returns None if the batch cannot be cut, or if the step does not generate a tensor of tokens.
    """
    step = replace(step, loader_key=(step.loader_key, "generate"), reads_output=False)
    engine = run.splitter.engine
    options = engine.runner.options
    layout = engine.planner.loader_state(step.loader_key).layout
    if options.split == "never" or Batch(inputs, engine.runner.module, layout).why_unsplittable:
        return None
    model = run.trainer.model
    generate = model.generate

    def stop_after_generating(*args: Any, **kwargs: Any) -> None:
        raise _Generated(generate(*args, **kwargs), _padding_token(model, kwargs))

    def generate_part(micro_batch: Any) -> list[dict[str, Any] | None]:
        row_count = len(Batch(micro_batch, engine.runner.module, layout))
        with run.forward_pass(), replaced(model, "generate", stop_after_generating):
            try:
                predict(micro_batch)
            except _Generated as generated:
                tokens = generated.tokens
                if isinstance(tokens, Tensor) and tokens.ndim == 2 and len(tokens) % row_count == 0:
                    by_row = tokens.unflatten(0, (row_count, -1)).tolist()
                    return [{"answers": answers, "padding": generated.padding} for answers in by_row]
        return [None] * row_count

    # No audit could tell a wrong cut from rounding here, since rounding can change a token and all that follow it.
    with replaced(options, "split", "step"), replaced(options, "hides_ranks", False), run.records.discarding():
        own_rows = run.splitter.evaluate(generate_part, inputs, step)
    rows = [row for each in engine.ranks.gather(own_rows) for row in each or []]
    if None in rows:
        return None
    width = max(len(row["answers"][0]) for row in rows)
    padded = [[answer + [row["padding"]] * (width - len(answer)) for answer in row["answers"]] for row in rows]
    return torch.tensor(padded)


def answering_with(model: nn.Module, tokens: Tensor) -> AbstractContextManager[None]:
    """Return a context in which the model's first `generate` gives these rows of `generate_in_parts`'s result."""
    generate: Any = model.generate
    waiting = [tokens.flatten(0, 1)]
    return replaced(model, "generate", lambda *args, **kwargs: waiting.pop() if waiting else generate(*args, **kwargs))


def _padding_token(model: Any, arguments: Mapping[str, Any]) -> int:
    """Return the token that `generate` puts after a row that has ended, when it is called with these arguments."""

    def setting(name: str) -> Any:
        configs = (arguments.get("generation_config"), getattr(model, "generation_config", None))
        values = [arguments.get(name), *(getattr(config, name, None) for config in configs)]
        return next((value for value in values if value is not None), None)

    padding, ends = setting("pad_token_id"), setting("eos_token_id")
    is_zero_in_beam_search = padding == 0 and (setting("num_beams") or 1) > 1  # That search takes 0 for no token.
    if ends is not None and (padding is None or is_zero_in_beam_search):
        return int(torch.as_tensor(ends).flatten()[0])
    return int(padding or 0)
