"""Holds the syntax trees of a script and of the project's modules that it imports."""

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import resolve_name
from pathlib import Path
from typing import TypeVar

from isosweep.code.imports import Certainty, follow_imports, module_file, read_source
from isosweep.code.init.source.syntax import is_main_guard, last_name
from isosweep.code.source_files import is_library
from isosweep.errors import InputError

Node = TypeVar("Node", bound=ast.AST)

_NEVER_READ = {"isosweep", "isobatch", "lightning", "pytorch_lightning", "torch", "transformers", "hydra", "wandb"}
"""The packages whose source says nothing about a project, however they are installed."""


@dataclass
class Source:
    """Holds one parsed file."""

    file: Path
    tree: ast.Module
    imports: dict[str, str] = field(default_factory=dict)
    """The dotted name behind each name that the file imports."""
    star_imports: list[str] = field(default_factory=list)


class Project:
    """Parses a script and its imports. Raises `InputError` if the script cannot be read or is not valid Python."""

    def __init__(self, script: Path) -> None:
        self.modules: dict[str, Source] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._sources: dict[ast.AST, Source] = {}
        self._nodes: dict[type, list[ast.AST]] = defaultdict(list)
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        self._installed_packages: set[str] = set()

        tree = _parse_script(script)
        self._package_root, self.module_name = _place_in_package(script)
        self._folders = [script.parent, Path(), Path("src")]
        if b"sys.path" in read_source(script):  # What it adds is nearly always the folder above its own.
            self._folders.append(script.absolute().parent.parent)
        self.script = self._register(self.module_name, script, tree)
        self._follow(self.module_name if self.has_relative_imports else script)

    @property
    def has_relative_imports(self) -> bool:
        """Whether the script works only as a module of its package, with `python -m`."""
        return any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(self.script.tree))

    @property
    def text(self) -> bytes:
        """The source of all the files."""
        return b"\n".join(read_source(source.file) for source in self._sources.values())

    def add_module(self, dotted_name: str, even_if_installed: bool = False) -> None:
        """Read a module that is named in some other way than by an import. The name may end in that of a class."""
        if even_if_installed:
            self._installed_packages.add(dotted_name.partition(".")[0])
        self._follow(dotted_name)

    def nodes(self, kind: type[Node]) -> list[Node]:
        """Return all nodes of one class, the script's first, and each file's from top to bottom."""
        return [node for node in self._nodes[kind] if isinstance(node, kind)]

    def calls(self, *names: str) -> list[ast.Call]:
        """Return the calls of functions and methods that have one of those names."""
        return [call for name in names for call in self._calls[name]]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that enclose this one, from the innermost to the module."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def enclosing(self, node: ast.AST, kind: type[Node]) -> Node | None:
        """Return the innermost node of that class around this one."""
        return next((ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, kind)), None)

    def source_of(self, node: ast.AST) -> Source:
        """Return the file that holds a node."""
        return self._sources[[node, *self.ancestors(node)][-1]]

    def place_of(self, node: ast.AST) -> str:
        """Return a node's file and line, as in `train.py:12`."""
        return f"{short_path(self.source_of(node).file)}:{getattr(node, 'lineno', 1)}"

    def _follow(self, root: str | Path) -> None:
        def find_unread_file(name: str) -> Path | None:
            is_read = name in self.modules and self.modules[name] is not self.script
            return None if is_read else self._find_file(name)

        for module in follow_imports([(root, Certainty.SURE)], find_unread_file):
            if module.file is None or module.name in self.modules or module.file.samefile(self.script.file):
                continue
            with suppress(SyntaxError, ValueError):  # The trial will say what is wrong, if it needs the file.
                tree = ast.parse(read_source(module.file))
                tree.body = [statement for statement in tree.body if not is_main_guard(statement)]
                self._register(module.name, module.file, tree)

    def _find_file(self, name: str) -> Path | None:
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top in _NEVER_READ:
            return None
        own_package = [self._package_root] if top == self.module_name.partition(".")[0] else []
        for folder in (*self._folders, *own_package):
            if file := module_file(name, folder, installed=False):
                return file
        file = module_file(name)
        return file if file and (top in self._installed_packages or not is_library(file)) else None

    def _register(self, name: str, file: Path, tree: ast.Module) -> Source:
        source = self.modules[name] = self._sources[tree] = Source(file, tree)
        package = name if file.name == "__init__.py" else name.rpartition(".")[0]
        pending: list[ast.AST] = [tree]
        while pending:
            node = pending.pop()
            self._nodes[type(node)].append(node)
            if isinstance(node, ast.Call):
                self._calls[last_name(node.func)].append(node)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                _record_import(node, source, package)
            children = list(ast.iter_child_nodes(node))
            self._parents.update(dict.fromkeys(children, node))
            pending += reversed(children)
        return source


def short_path(path: Path) -> str:
    """Return a path from the working folder if it lies there, and else the whole path."""
    whole = Path(os.path.normpath(path.absolute()))
    return str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)


def _parse_script(script: Path) -> ast.Module:
    try:
        return ast.parse(script.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {script}: {error.strerror}. Give the path of your training script.") from None
    except (SyntaxError, ValueError) as error:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise InputError(f"{script} is not valid Python {version}: {error}. Correct it, and try again.") from None


def _place_in_package(script: Path) -> tuple[Path, str]:
    """Return the folder that holds the script's outermost package, and the script's dotted name from there."""
    path = Path(os.path.normpath(script.absolute()))
    packages = [folder for folder in path.parents[:3] if (folder / "__init__.py").is_file() and folder != Path.cwd()]
    root = packages[-1].parent if packages else path.parent
    while root != Path.cwd() and root != root.parent and (root / "__init__.py").is_file():
        root = root.parent
    return root, ".".join(path.relative_to(root).with_suffix("").parts)


def _record_import(node: ast.Import | ast.ImportFrom, source: Source, package: str) -> None:
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            source.imports[alias.asname or top] = alias.name if alias.asname else top
        return
    with suppress(ImportError):  # A relative import may lead out of the package.
        module = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            if alias.name == "*":
                source.star_imports.append(module)
            else:
                source.imports[alias.asname or alias.name] = f"{module}.{alias.name}"
