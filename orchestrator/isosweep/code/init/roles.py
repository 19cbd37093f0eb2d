"""Picks a script's learning rate, batch, length, seed and output folders from its settings, by their names."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from isosweep.code.init.folders import output_folders
from isosweep.code.init.loaders import LoaderBatches, loader_batches
from isosweep.code.init.settings import Setting
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument, last_name
from isosweep.code.init.words import TEST_WORDS, TRAINING_WORDS, VALIDATION_WORDS, words_of
from isosweep.sweepfile.fields import is_number


def _names(text: str) -> list[str]:
    """Return the names in a text without their underscores, which is how names are compared."""
    return text.replace("_", "").split()


# The usual names, with the likeliest first.
_RATES = _names("lr learning_rate base_lr lr_base init_lr initial_lr lr_init lr0 max_lr peak_lr train_lr start_lr blr")
_BATCHES = _names(
    "train_batch_size per_device_train_batch_size batch_size_train batch_size train_bs train_batch bs bsz batch"
)
_LENGTHS = _names(
    "max_epochs num_train_epochs epochs num_epochs n_epochs train_epochs total_epochs max_epoch num_epoch n_epoch "
    "nb_epochs epoch max_steps max_train_steps train_steps num_train_steps total_steps total_timesteps num_steps "
    "max_iters max_iter num_iters n_iters iterations steps"
)
_SEEDS = _names("seed seed_everything random_seed manual_seed rng_seed")

_NOT_TRAINING = VALIDATION_WORDS | TEST_WORDS | {"predict", "inference", "infer", "generation"}
_NOT_A_RATE = frozenset(
    _names(
        "min minimum final end last warmup warm decay scheduler schedule sched step steps gamma factor mult multiplier "
        "scale scaling ratio drop patience noise cycle size power epoch epochs type policy milestones find finder"
    )
)
_SIDE_SECTIONS = frozenset({"scheduler", "callbacks", "logger", "ema", "swa", "warmup"})
"""The parts of a config whose rates and lengths are seldom those of the whole run."""

# How a name was recognised, with the surest first.
_USUAL, _BY_USE, _BY_WORDS = range(3)


@dataclass(frozen=True)
class Roles:
    """Holds the settings that matter to a sweep. The lists of rates and batches have the likeliest first."""

    rates: list[Setting]
    batches: list[Setting]
    length: Setting | None
    seed: Setting | None
    folders: list[Setting]

    @property
    def score(self) -> tuple[bool, bool]:
        """A value that is greater for the settings that are more worth sweeping."""
        return bool(self.rates), bool(self.batches)

    @property
    def chosen(self) -> list[Setting]:
        """The settings that the sweep file sets."""
        optional = [self.length, self.seed]
        return [*self.rates[:1], *self.batches[:1], *filter(None, optional), *self.folders]


def find_roles(project: Project, settings: Sequence[Setting]) -> Roles:
    """Return which of the settings are the rate, the batch and so on."""
    numbers = [setting for setting in settings if setting.default is None or is_positive(setting.default)]
    lists = [setting for setting in settings if _is_list_of_sizes(setting.default)]
    passed_rates = {last_name(argument(call, "lr")) for call in project.nodes(ast.Call)}
    loaders = loader_batches(project)
    sizes = [setting for setting in numbers + lists if not _is_for_evaluation(setting, settings, loaders)]

    rates = _ranked(numbers, _RATES, passed_rates, _has_words_of_rate)
    batches = _ranked(sizes, _BATCHES, set(filter(None, loaders.training)), _has_words_of_batch)
    lengths = _ranked([setting for setting in numbers if _may_be_length(setting)], _LENGTHS)
    if lengths and lengths[0].name.endswith(
        "num_train_epochs"
    ):  # In Hugging Face's scripts, steps win if they are set.
        lengths.sort(key=lambda setting: not setting.name.endswith(("max_steps", "max_train_steps")))
    seeds = _ranked([setting for setting in settings if isinstance(setting.default, int | None)], _SEEDS)
    seeds.sort(key=lambda setting: setting.name.count("."))
    return Roles(rates, batches, next(iter(lengths), None), next(iter(seeds), None), output_folders(settings))


def is_positive(value: Any) -> bool:
    """Return whether a value is a finite number above 0."""
    return is_number(value) and 0 < value < math.inf


def _is_for_evaluation(setting: Setting, settings: Sequence[Setting], loaders: LoaderBatches) -> bool:
    """Return whether a setting's help, or the loaders that get it, show that it is no batch for training."""
    if _is_passed(setting, loaders.training):
        return False
    words = words_of(setting.help)
    is_described = not _NOT_TRAINING.isdisjoint(words) and TRAINING_WORDS.isdisjoint(words)
    has_other_batch = None in loaders.training or any(_is_passed(other, loaders.training) for other in settings)
    return is_described or (has_other_batch and _is_passed(setting, loaders.evaluation))


def _is_passed(setting: Setting, passed_names: set[str | None]) -> bool:
    names = [words_of(name.rpartition(".")[2]) for name in (setting.name, *setting.aliases)]
    return any(words_of(passed) in names for passed in passed_names if passed)


def _may_be_length(setting: Setting) -> bool:
    is_first_epoch = re.search(r"\b(start|resum)\w* (\w+ )?(from|epoch|at)\b", setting.help.lower())
    return bool(setting.default) and not _is_aside(setting.name) and not is_first_epoch


def _is_list_of_sizes(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(size, int) and size > 0 for size in value)


def _ranked(
    settings: Sequence[Setting],
    usual_names: list[str],
    passed_names: set[str] | None = None,
    has_words: Callable[[list[str], str], bool] | None = None,
) -> list[Setting]:
    """Return the settings that fit a role, the likeliest first.

    `passed_names` are the names whose values the script passes on in that role, as `eta` is in `SGD(lr=args.eta)`.
    `has_words` judges the words of any other name, and the setting's help.
    """
    passed = {"".join(words_of(name)) for name in passed_names or () if name}
    ranks: dict[str, tuple[int, ...]] = {}
    for setting in settings:
        for name in (setting.name, *setting.aliases):
            words = words_of(name.rpartition(".")[2])
            joined = "".join(words)
            if not _NOT_TRAINING.isdisjoint(words_of(name)):
                continue
            if joined in usual_names:
                kind, place = _USUAL, usual_names.index(joined)
            elif joined in passed:
                kind, place = _BY_USE, 0
            elif has_words and has_words(words, setting.help.lower()):
                kind, place = _BY_WORDS, len(words)
            else:
                continue
            rank = (_is_aside(name), kind, setting.default is None, place, name.count("."))
            ranks[setting.name] = min(rank, ranks.get(setting.name, rank))
    return sorted((setting for setting in settings if setting.name in ranks), key=lambda setting: ranks[setting.name])


def _is_aside(name: str) -> bool:
    return not _SIDE_SECTIONS.isdisjoint(words_of(name.rpartition(".")[0]))


def _has_words_of_rate(words: list[str], help_text: str) -> bool:
    is_rate = "lr" in words or "learningrate" in "".join(words)
    is_described = help_text.removeprefix("initial ").partition("(")[0].strip(" .") == "learning rate"
    return (is_rate or is_described) and _NOT_A_RATE.isdisjoint(words)


def _has_words_of_batch(words: list[str], help_text: str) -> bool:
    is_batch = "bs" in words or "batchsize" in "".join(words)
    return is_batch or help_text.partition("(")[0].strip(" .") == "batch size"
