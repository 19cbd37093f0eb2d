"""Picks the folders that a script writes to from its settings, by their names and their help."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from isosweep.code.init.settings import Setting
from isosweep.code.init.words import words_of

_FOLDER_WORDS = ("dir", "directory", "folder")
_SURE_OUTPUTS = ("output", "outputs", "out", "save")
_OUTPUTS = (*_SURE_OUTPUTS, "log", "logs", "work", "exp", "experiment", "run", "result", "results", "defaultroot")
_WEIGHTS = ("checkpoint", "checkpoints", "ckpt", "model")
"""A folder with such a name is often an input, so it counts only if the script has no other output folder."""
_READING = re.compile(r"(re)?load\w*|read\w*|pretrained|teacher")
_RESUMING = re.compile(r"resum\w*|restor\w*|continue")
_WRITING = re.compile(r"sav(e|es|ing)|writ\w+|stor(e|es|ing)|outputs?")


def output_folders(settings: Sequence[Setting]) -> list[Setting]:
    """Return the settings that are to name the trial's own folder."""
    outputs = [setting for setting in _named_as_outputs(settings) if not _is_input(setting)]
    weights = [setting for setting in settings if _is_folder(setting, _WEIGHTS) and not _may_be_input(setting)]
    return outputs or weights[:1]


def folder_doubts(settings: Sequence[Setting]) -> list[str]:
    """Return a sentence for each folder that the script may both read from and write to."""
    chosen = output_folders(settings)
    doubts = []
    for setting in _named_as_outputs(settings):
        if setting in chosen and _help_has(setting, _READING):
            doubts.append(f"The script may read from {setting.name}, which is empty when a trial starts. Check that.")
        elif setting.default and not chosen:
            doubts.append(
                f"{setting.name} seems to be an input, so all trials share it. If the script writes there, set it to "
                "${trial_dir}."
            )
    return doubts


def _named_as_outputs(settings: Sequence[Setting]) -> list[Setting]:
    folders = [setting for setting in settings if _is_folder(setting, _OUTPUTS)]
    return [setting for setting in folders if "data" not in setting.name.rpartition(".")[0]]


def _is_folder(setting: Setting, purposes: Sequence[str]) -> bool:
    """Return whether the setting names a folder for one of those purposes, and not a file."""
    if not isinstance(setting.default, str | None):
        return False
    name = "".join(words_of(setting.name.rpartition(".")[2]))
    if any(name == purpose + word for purpose in purposes for word in _FOLDER_WORDS):
        return True
    may_be_a_file = name in ("out", "output", "outpath", "outputpath", "savepath") and "output" in purposes
    is_described = not set(_FOLDER_WORDS).isdisjoint(words_of(setting.help))
    default = setting.default or ""
    return may_be_a_file and (is_described or ("/" in default and not PurePath(default).suffix))


def _is_input(setting: Setting) -> bool:
    """Return whether the help or the config's section says that a folder is read, and nothing that it is written."""
    section, _, name = setting.name.rpartition(".")
    is_in_input_section = any(_READING.fullmatch(word) or _RESUMING.fullmatch(word) for word in words_of(section))
    is_read = _help_has(setting, _READING) or _help_has(setting, _RESUMING)
    is_written = _help_has(setting, _WRITING) or name.lstrip("-").startswith(_SURE_OUTPUTS)
    return is_in_input_section or (is_read and not is_written)


def _help_has(setting: Setting, word: re.Pattern[str]) -> bool:
    return any(map(word.fullmatch, words_of(setting.help.replace("pre-trained", "pretrained"))))


def _may_be_input(setting: Setting) -> bool:
    words = words_of(f"{setting.name} {setting.help} {setting.default}")
    return any(word.startswith(("load", "pretrain", "resum", "teacher")) for word in words)
