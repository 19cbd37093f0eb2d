"""Reads from a metric's name what it measures, on which data, and whether less or more of it is better."""

import re
from enum import IntEnum
from itertools import pairwise

from isosweep.code.init.words import TEST_WORDS, TRAINING_WORDS, VALIDATION_WORDS, words_of

NEGATIONS = frozenset({"neg", "negative"})
SPREADS = frozenset({"std", "stdev", "stddev", "stderr", "sem", "var", "variance", "gap"})
"""The words that make a name one for how much a metric varies."""

_LOSS = re.compile(r"\w*loss|nll|cost|ce|xent")
_ERROR = re.compile(
    r"err(or)?\d*|r?msl?e|mae|s?mape|ppl|perplexity|[wc]er|eer|fid|bp[bcd]|lpips|regret|brier|ece|crps|deviance"
)
_SCORE = re.compile(
    r"(acc|accuracy|top|prec|map|ndcg|rouge|bleu|recall)\d*|(pr|roc)?auc|auroc|auprc|f1|fscore|m?iou|dice|precision"
    r"|reward|return|score|psnr|ssim|r2|rouge?l|mrr|mcc|chrf|pearson|spearman|correlation|kappa|elbo|likelihood"
)
_NOT_A_MEASURE = SPREADS | {"scale", "weight", "time", "norm", "count", "grad", "coef"}
_PLAIN_WORDS = (VALIDATION_WORDS | TEST_WORDS | TRAINING_WORDS) | frozenset(
    {"total", "overall", "combined", "sum", "avg", "average", "mean", "epoch", "episode", "step", "best", "final"}
    | {"current", "set", "the", "with", "metrics", "losses", "printed"}
)
"""The words that can stand beside "loss" or "score" without making it one of a special kind."""


class Stage(IntEnum):
    """Says which data a metric is measured on. A sweep prefers the lower."""

    VALIDATION = 0
    TEST = 1
    UNKNOWN = 2
    TRAINING = 3

    @property
    def is_evaluation(self) -> bool:
        """Whether the model is known not to train on the data."""
        return self < Stage.UNKNOWN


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


def is_measure(name: str) -> bool:
    """Return whether a name is that of a loss, an error or a score."""
    words = words_of(name)
    has_measure = any(kind.fullmatch(word) for word in words for kind in (_LOSS, _ERROR, _SCORE))
    return (has_measure or "mAP" in name) and _NOT_A_MEASURE.isdisjoint(words)


def goal_of(name: str) -> str | None:
    """Return whether a metric with that name is to be minimized or maximized, or None if the name does not say."""
    if not is_measure(name):
        return None
    words = words_of(name)
    measures = {word for word in words if is_measure(word)}
    is_negated = not NEGATIONS.isdisjoint(words)
    if measures == {"score"} and not _PLAIN_WORDS.issuperset(_neighbours(words, "score")):
        return None  # Less of some scores is better, as of `davies_bouldin_score`.
    if is_negated and measures == {"loss"} and "log" not in words:
        return None  # `neg_loss` may be the loss on negative examples.
    is_cost = any(_LOSS.fullmatch(word) or _ERROR.fullmatch(word) for word in words)
    return "minimize" if is_cost != is_negated else "maximize"


def is_loss(name: str) -> bool:
    """Return whether a name is that of a loss."""
    return any(map(_LOSS.fullmatch, words_of(name)))


def is_loss_term(name: str) -> bool:
    """Return whether a name seems to be that of one term of a loss, as `kl_loss` does and `total_loss` does not."""
    return not _PLAIN_WORDS.issuperset(_neighbours(words_of(name), "loss"))


def _neighbours(words: list[str], word: str) -> list[str]:
    """Return the words next to one, apart from those of the stage."""
    kept = [other for other in words if stage_of(other) == Stage.UNKNOWN]
    return [other for pair in pairwise(kept) if word in pair for other in pair if other != word]
