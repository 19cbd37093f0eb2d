"""Replaces a library's functions and methods, so that its users notice nothing else."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from isosweep import _compat

Resolver = Callable[[Any], Any]
"""A function that gives the path to use in place of one that the script has named."""


def patch(holder: Any, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that puts a function in place of those of a module or a class, under the same names.

    The function is called with the original, and then with the caller's arguments.
    """

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            _replace(holder, name, replacement)
        return replacement

    return decorate


def redirect(holder: Any, *names: str, **resolvers: Resolver) -> None:
    """Pass the first arguments of those functions, which are named here in their order, through their resolvers."""

    @patch(holder, *names)
    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_relative_to_descriptor(kwargs):
            return original(*args, **kwargs)
        arguments = list(args)
        for index, (parameter, resolve) in enumerate(resolvers.items()):
            if index < len(arguments):
                arguments[index] = resolve(arguments[index])
            elif parameter in kwargs:
                kwargs[parameter] = resolve(kwargs[parameter])
        return original(*arguments, **kwargs)


def is_relative_to_descriptor(options: dict[str, Any]) -> bool:
    """Return whether a call's paths start from an open folder, and so cannot be resolved."""
    return any(key.endswith("dir_fd") and value is not None for key, value in options.items())


def _replace(holder: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(holder, name)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    if not isinstance(holder, type):
        function.__module__ = holder.__name__  # Pickle finds it by its module, as for `pool.map(os.remove, paths)`.
    setattr(holder, name, function)
    if holder is os:
        _compat.replace_in_pathlib(name, original, function)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in functions:
                functions.add(function)
