"""The source uses private names only where it may: its own package's anywhere, and other libraries' in `_compat`."""

import ast
import re

import pytest

import isobatch
from isobatch.adapters.huggingface._compat import NAMES as HUGGING_FACE_NAMES
from isobatch.private_names import NAMES
from isosweep import private_names
from support.paths import REPOSITORY

PACKAGES = {"isosweep": REPOSITORY / "orchestrator" / "isosweep", "isobatch": REPOSITORY / "trainer" / "isobatch"}
DOCUMENTED = {"_exit", "_asdict", "_fields", "_replace", "_make", "_mapping", "_compat"}
"""These begin with an underscore, but are public in `os`, named tuples and SQLAlchemy's rows, or are ours."""
PYTHONS_OWN = {
    "_NormalAccessor",
    "_StringGlobber",
    "_normal_accessor",
    "_clear",
    "_exit_function",
    "_getframe",
    "_lock",
    "_registered_with_atexit",
    "_registry",
}
PYTHONS_OWN |= {"_forkserver", "_forkserver_address", "_forkserver_alive_fd", "_forkserver_pid"}
PYTHONS_OWN |= {"_run_exitfuncs", "_showwarning_orig", "_shutdown"}
OPTIONAL = {"_as_dict", "_checkpoint_internal", "_user_hooks", "_encodings", "_gradient_checkpointing_func"}
"""Without the first, wandb's public way is used. The next two are only set, and the others are transformers'."""
SHARED_MODULES = ("adapters.huggingface.interface", "adapters.plain.hook", "adapters.plain.loop.LOOP")
SHARED_MODULES += ("errors", "hooks", "private_names", "recipes", "units", "versions")
"""The modules of isobatch that isosweep may import."""


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def names_used(tree):
    """Yield each attribute, each imported name, and each text that is used as the name of an attribute."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for path in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                yield from path.split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield ast.unparse(node.args[1]).strip("'")
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("vars("):
            yield ast.unparse(node.slice).strip("'")


def foreign_private_names(trees):
    own = {name for tree in trees.values() for name in names_defined(tree)}
    return {
        (file, name)
        for file, tree in trees.items()
        for name in names_used(tree)
        if is_private(name) and name not in own
    }


def parsed(package):
    folder = PACKAGES[package]
    return {str(file.relative_to(folder)): ast.parse(file.read_text()) for file in folder.rglob("*.py")}


@pytest.mark.parametrize("package", PACKAGES)
def test_only_compat_uses_another_librarys_private_names(package):
    trees = parsed(package)
    compat = {file: trees.pop(file) for file in list(trees) if "_compat" in file}
    assert foreign_private_names(trees) == set()
    assert foreign_private_names(compat)


def test_each_of_those_names_is_looked_for_at_start_up():
    features = [value for value in vars(private_names).values() if isinstance(value, private_names.Feature)]
    listed = set(re.findall(r"\w+", str([NAMES, HUGGING_FACE_NAMES, *(feature.names for feature in features)])))
    used = set()
    for package in PACKAGES:
        compat = {file: tree for file, tree in parsed(package).items() if "_compat" in file}
        used |= {name for _, name in foreign_private_names(compat)}
    assert used - listed == PYTHONS_OWN | OPTIONAL


def test_isosweep_imports_only_the_trainers_public_names():
    allowed_modules = tuple(f"isobatch.{name}" for name in SHARED_MODULES)
    for file, tree in parsed("isosweep").items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "isobatch":
                for alias in node.names:
                    is_public = node.module == "isobatch" and alias.name in isobatch.__all__
                    path = f"{node.module}.{alias.name}"
                    assert is_public or path.startswith(allowed_modules), (file, path)
