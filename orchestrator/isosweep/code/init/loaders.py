"""Finds the names that a script passes as the batch to its loaders for training, and to those for evaluation."""

import ast
from typing import NamedTuple

from isosweep.code.init.metrics.meaning import stage_of
from isosweep.code.init.source.project import Project
from isosweep.code.init.source.syntax import argument, assignment, last_name


class LoaderBatches(NamedTuple):
    """Holds the names of the batches of a script's `DataLoader`s. A batch that is written as a number has None."""

    training: set[str | None]
    evaluation: set[str | None]


def loader_batches(project: Project) -> LoaderBatches:
    """Return the batches. A loader counts as one for training unless something names another stage."""
    batches = LoaderBatches(set(), set())
    for call in project.calls("DataLoader"):
        if size := argument(call, "batch_size", 1):
            names = batches.evaluation if _is_for_evaluation(project, call) else batches.training
            names.add(None if isinstance(size, ast.Constant) else last_name(size))
    return batches


def _is_for_evaluation(project: Project, loader: ast.Call) -> bool:
    targets = [last_name(target) for target, _ in assignment(next(project.ancestors(loader)))]
    dataset = argument(loader, "dataset", 0)
    function = project.enclosing(loader, ast.FunctionDef)
    dataset_text = ast.unparse(dataset).replace("train=False", "test") if dataset else ""
    return stage_of(*targets, dataset_text, function.name if function else "").is_evaluation
