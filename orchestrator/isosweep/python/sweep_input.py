"""Turns the arguments of `isosweep.launch` into a valid sweep."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from isosweep.code.pickling import sweep_keys
from isosweep.errors import InputError
from isosweep.sweepfile.loader import Loaded, default_name, load_document
from isosweep.sweepfile.yaml_reader import MAX_BYTES, Document, parse_document, read_document

SweepInput: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_STRING_OR_LARGE_WHOLE_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\d.])(\d{4,})\.0(?![\de])')


def read_sweep(
    source: SweepInput, function: Callable[..., Any] | None, pinned: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Loaded:
    """Validate a file or a dict. `pinned` is as `--set`, and `overrides` other than None replace top-level keys."""
    if isinstance(source, Mapping):
        document = _document_of(source)
        function_name = re.sub(r"\W", "", getattr(function, "__name__", "sweep"))
        name = f"{Path.cwd().name}-{function_name}".lstrip("-")
    elif isinstance(source, str | os.PathLike):
        document = read_document(Path(source))
        name = default_name(Path(source))
    else:
        raise InputError(f"Give the path of a sweep file, or a dict with its keys, and not a {type(source).__name__}.")
    if not isinstance(pinned, Mapping):
        raise InputError("set takes a dict, as in set={'lr': 1e-3}.")

    if function is not None and isinstance(document.values, dict):
        if overrides["program"] or overrides["recipe"]:
            raise InputError("Trials run one of function, program and recipe. Give only one.")
        for key in ("program", "command", "recipe"):
            document.values.pop(key, None)
        document.values |= sweep_keys(function, _has_budget(document.values, pinned))
    assignments = [f"{key}={_to_json(value)}" for key, value in pinned.items()]
    loaded = load_document(document, name, assignments, **overrides)
    if not loaded.sweep.is_runnable:
        raise InputError("The sweep names nothing to run. Pass function=..., or give it a program or a recipe.")
    return loaded


def _document_of(values: Mapping[str, Any]) -> Document:
    """Return a copy of the values as if they had been read from a file, and so within the same limits."""
    text = _to_json(values)
    if len(text) > MAX_BYTES:
        raise InputError("A sweep may be at most 1 MiB as JSON. Give the paths of large values instead.")
    return Document("the sweep", parse_document(text, "the sweep").values, has_lines=False)


def _has_budget(values: Mapping[str, Any], pinned: Mapping[str, Any]) -> bool:
    training = values.get("training")
    is_in_file = isinstance(training, dict) and "budget" in training
    return is_in_file or any(key.startswith("training.budget") for key in pinned)


def _to_json(value: Any) -> str:
    """Return the value as a file would have it. A whole float from 1000 up is taken to be written as 1e3 is."""
    try:
        text = json.dumps(value, default=_plain_value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A sweep holds only finite numbers, text, booleans, None, lists and dicts: {error}") from None
    return _STRING_OR_LARGE_WHOLE_FLOAT.sub(lambda match: f"{match[1]}e0" if match[1] else match[0], text)


def _plain_value(value: Any) -> Any:
    """Convert what people put in such a dict, and JSON does not know: arrays, ranges, paths and other mappings."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value[:MAX_BYTES])
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{value!r} is none of these. Give its name, and look that up in the trial.")
