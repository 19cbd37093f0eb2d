"""Finds a Hydra script's configs: the files in its config folder, and the dataclasses in its `ConfigStore`."""

import ast
import posixpath
import re
from pathlib import Path

from isosweep.code.imports import read_source
from isosweep.code.init.inputs.class_defaults import signature_settings
from isosweep.code.init.inputs.config_values import Config, read_config, remove
from isosweep.code.init.inputs.hydra_defaults import ConfigNode
from isosweep.code.init.source.constants import value_of
from isosweep.code.init.source.names import resolved
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument
from isosweep.sweepfile.yaml_reader import read_document

_PACKAGE_LINE = re.compile(rb"\s*#\s*@package\s+(\S+)")
"""Hydra heeds this line only at the top of a file."""


class HydraConfigs:
    """Loads configs by their paths, such as `model/small`."""

    def __init__(self, project: Project, folder: Path) -> None:
        self._project = project
        self._folder = folder
        self._stored: dict[str, ast.Call] = {}
        for call in project.calls("store"):
            name = value_of(project, argument(call, "name", 0))
            group = value_of(project, argument(call, "group", 2))
            if isinstance(name, str):
                self._stored[posixpath.join(str(group or ""), name)] = call

    def has_group(self, group: str) -> bool:
        """Return whether a name on the command line is that of a config group, and not of a value."""
        return (self._folder / group).is_dir() or any(path.startswith(f"{group}/") for path in self._stored)

    def load(self, path: str) -> ConfigNode | None:
        """Return a config, or None if there is none. A file is merged into a stored config with the same name."""
        path = path.removesuffix(".yaml")
        stored = self._stored_node(self._stored[path]) if path in self._stored else None
        file = self._folder / f"{path}.yaml"
        if not file.is_file():
            return stored
        content = read_document(file).values
        defaults = content.get("defaults") if isinstance(content, dict) else None
        package = _PACKAGE_LINE.match(read_source(file))
        values = (stored.values if stored else {}) | read_config(file)
        return _node(values, defaults, package[1].decode(errors="replace") if package else None)

    def _stored_node(self, call: ast.Call) -> ConfigNode:
        project = self._project
        node = resolved(project, argument(call, "node", 1))
        definition = resolved(project, node.func) if isinstance(node, ast.Call) else node
        values = {setting.name: setting for setting in signature_settings(project, definition, "")}
        defaults = values["defaults"].default if "defaults" in values else None
        return _node(values, defaults, value_of(project, argument(call, "package", 3)))


def _node(values: Config, defaults: object, package: str | None) -> ConfigNode:
    remove(values, "defaults")
    return ConfigNode(values, defaults if isinstance(defaults, list) else [], package)
