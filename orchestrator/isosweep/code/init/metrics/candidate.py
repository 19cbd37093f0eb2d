"""Describes a metric that a script reports, and judges from its name and its place how well it suits a sweep."""

import ast
import re
from dataclasses import dataclass
from enum import IntEnum

from isosweep.code.init.source.project import Project
from isosweep.code.init.words import TEST_WORDS, TRAINING_WORDS, VALIDATION_WORDS, words_of

_LOSS = re.compile(r"\w*loss|nll|cost|ce|xent")
_ERROR = re.compile(r"err(or)?\d*|r?mse|mae|mape|ppl|perplexity|[wc]er|eer|fid|bp[bcd]|lpips|regret")
_SCORE = re.compile(
    r"(acc|accuracy|top|prec|map|ndcg|rouge|bleu|recall)\d*|(pr|roc)?auc|auroc|auprc|f1|fscore|m?iou|dice|precision"
    r"|reward|return|score|psnr|ssim|r2|rouge?l|mrr|mcc|chrf|pearson|spearman|correlation|kappa|elbo|likelihood"
)
_LOGGING_SWITCH = re.compile(r"wandb|writer|tensorboard|\btb|_tb\b|track", re.IGNORECASE)
_BATCH_LOOP = re.compile(r"loader|batches|\bdl\b|_dl\b|_iter\b", re.IGNORECASE)


class Stage(IntEnum):
    """Says which data a metric is measured on. A sweep prefers the lower."""

    VALIDATION = 0
    TEST = 1
    UNKNOWN = 2
    TRAINING = 3


class Channel(IntEnum):
    """Says how a metric is known to leave the script. A sweep prefers the lower."""

    REPORTED = 0
    """It is passed to `isosweep.report`."""
    LOGGED = 1
    MONITORED = 2
    """A callback watches it, but the call that logs it was not found."""
    PRINTED = 3


@dataclass(frozen=True)
class Candidate:
    """Describes a value that could be a sweep's metric."""

    name: str
    stage: Stage
    channel: Channel
    origin: str
    goal: str | None
    """`minimize` or `maximize`, or None if nothing says which."""
    is_monitored: bool = False
    is_per_batch: bool = False
    """Whether it is given for single batches, so that its best value says little."""
    condition: str | None = None
    """The test in the source without which it is not logged, such as `args.use_wandb`."""
    pattern: str | None = None
    is_ambiguous: bool = False
    """Whether its pattern also matches another line that the script prints."""

    @property
    def rank(self) -> tuple[int, ...]:
        """A value that is lower for the better metric."""
        words = words_of(self.name)
        return (
            self.channel != Channel.REPORTED,
            self.goal is None and self.stage != Stage.VALIDATION,
            self.is_per_batch,
            self.stage,
            self.goal is None,
            self.condition is not None,
            self.channel,
            not self.is_monitored,
            "best" in words,
            self.is_ambiguous,
            {"reward", "return"}.isdisjoint(words),  # In reinforcement learning, a loss says little.
            not any(map(_LOSS.fullmatch, words)),
            len(words),
        )


def goal_of(name: str) -> str | None:
    """Return whether a metric with that name is to be minimized or maximized, or None if the name does not say."""
    words = words_of(name)
    if not {"scale", "weight", "time", "norm"}.isdisjoint(words):
        return None
    if any(_LOSS.fullmatch(word) or _ERROR.fullmatch(word) for word in words):
        return "minimize"
    is_score = any(map(_SCORE.fullmatch, words)) or "mAP" in name
    return ("minimize" if {"neg", "negative"} & set(words) else "maximize") if is_score else None


def stage_of(*texts: str) -> Stage:
    """Return the stage that the first of those texts to name one names. Within a text, the last such word counts."""
    for text in texts:
        for word in reversed(words_of(text)):
            if word in VALIDATION_WORDS:
                return Stage.VALIDATION
            if word in TEST_WORDS:
                return Stage.TEST
            if word in TRAINING_WORDS:
                return Stage.TRAINING
    return Stage.UNKNOWN


def function_name(project: Project, node: ast.AST) -> str:
    """Return the name of the function around a node, or "" if there is none."""
    function = project.enclosing(node, ast.FunctionDef)
    return function.name if function else ""


def logging_condition(project: Project, node: ast.AST) -> str | None:
    """Return the test of an `if` around the node that seems to switch a logger on, or None if there is none."""
    tests = [ast.unparse(ancestor.test) for ancestor in project.ancestors(node) if isinstance(ancestor, ast.If)]
    return next((test for test in tests if _LOGGING_SWITCH.search(test)), None)


def is_in_batch_loop(project: Project, node: ast.AST) -> bool:
    """Return whether the node lies in a loop over a data loader."""
    loops = [ancestor for ancestor in project.ancestors(node) if isinstance(ancestor, ast.For)]
    return any(_BATCH_LOOP.search(ast.unparse(loop.iter)) for loop in loops)
