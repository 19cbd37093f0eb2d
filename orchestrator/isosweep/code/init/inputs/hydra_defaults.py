"""Composes a Hydra config from its defaults list, as Hydra 1.1 and later do."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from isosweep.code.init.inputs.config_values import Config, join, merge

MISSING = "???"
"""What Hydra's configs hold in place of a value that must be given."""

_ENTRY = re.compile(r"(?P<keywords>(?:(?:optional|override)\s+)*)(?P<path>[^@]*)(?:@(?P<package>.*))?", re.DOTALL)
_MAX_PASSES = 5


class ConfigNode(NamedTuple):
    """Holds one of Hydra's configs: a file, or a dataclass in its store."""

    values: Config
    defaults: list[Any]
    package: str | None = None
    """The package that its `# @package` line names."""


class _Place(NamedTuple):
    """Says where a config stands in the tree of defaults."""

    path: str
    """Its group and its name, as in `model/small`."""
    package: str
    is_package_fixed: bool = False
    """Whether a defaults list has named the package, which then wins over the config's own."""


@dataclass
class Composer:
    """Merges a primary config with those that its defaults list names."""

    load: Callable[[str], ConfigNode | None]
    """Returns the config with a path such as `model/small`, or None if there is none."""
    chosen: dict[str, Any]
    """The options that the command line gives to groups, by `group` or `group@package`."""
    appended: list[dict[str, Any]]
    """The entries that the command line adds to the primary defaults list."""
    not_found: list[str] = field(default_factory=list)
    unchosen: list[str] = field(default_factory=list)
    """The groups whose option must be given, and is not."""
    _overrides: dict[str, Any] = field(default_factory=dict)

    def compose(self, name: str) -> Config:
        """Return the merged config. An `override` changes entries before it, so the tree is read until none is new."""
        config: Config = {}
        for _ in range(_MAX_PASSES):
            known_overrides = dict(self._overrides)
            config, self.not_found, self.unchosen = {}, [], []
            self._merge(config, _Place(name, ""), parents=())
            if self._overrides == known_overrides:
                break
        return config

    def _merge(self, config: Config, place: _Place, parents: tuple[str, ...], is_optional: bool = False) -> None:
        node = self.load(place.path) if place.path not in parents else None
        if node is None:
            if not is_optional and not place.path.startswith("hydra/"):
                self.not_found.append(place.path)
            return
        if node.package is not None and not place.is_package_fixed:
            group_package = posixpath.dirname(place.path).replace("/", ".")
            place = place._replace(package=_without_keywords(node.package.replace("_group_", group_package)))
        entries = node.defaults if "_self_" in node.defaults else [*node.defaults, "_self_"]
        for entry in entries if parents else [*entries, *self.appended]:
            if entry == "_self_":
                merge(config, [replace(value, name=join(place.package, key)) for key, value in node.values.items()])
                continue
            for child, is_child_optional in self._children(entry, place):
                self._merge(config, child, (*parents, place.path), is_child_optional)

    def _children(self, entry: Any, parent: _Place) -> Iterator[tuple[_Place, bool]]:
        """Yield each config that an entry of a defaults list selects, and whether it may be absent."""
        is_group = isinstance(entry, dict) and len(entry) == 1
        key, option = next(iter(entry.items())) if is_group else (entry, None)
        match = _ENTRY.fullmatch(str(key))
        if match is None:
            return
        path = posixpath.join("/", posixpath.dirname(parent.path), match["path"]).lstrip("/")
        written_group = match["path"] if is_group else posixpath.dirname(match["path"])
        is_package_fixed = match["package"] is not None
        relative_package = match["package"] if is_package_fixed else written_group.strip("/").replace("/", ".")
        package = _without_keywords(join(parent.package, relative_package))
        if not is_group:
            yield _Place(path, package, is_package_fixed), False
            return

        group = path if package == path.replace("/", ".") else f"{path}@{package or '_global_'}"
        if "override" in match["keywords"]:
            self._overrides[group] = option
            return
        option = (self._overrides | self.chosen).get(group, option)
        if option == MISSING:
            self.unchosen.append(group)
            return
        for name in option if isinstance(option, list) else [option]:
            if name is not None:
                yield _Place(f"{path}/{name}", package, is_package_fixed), "optional" in match["keywords"]


def _without_keywords(package: str) -> str:
    """Return a package as a prefix of names. `_global_` starts it again from the top."""
    below_global = package.rpartition("_global_")[2]
    return join(*(part for part in below_global.split(".") if part != "_here_"))
