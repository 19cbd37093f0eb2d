"""Runs the analysis of `sweep init` on a few files in the working folder, and loads the sweep file that it gives."""

import shlex
from pathlib import Path
from textwrap import dedent

from isosweep.code.checks import code_warnings
from isosweep.code.init.draft import draft_sweep
from isosweep.code.init.file_text import file_text
from isosweep.sweepfile.loader import load

FLAGS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--batch_size", type=int, default=32)
args = parser.parse_args()
"""


class Drafted:
    """The sweep for a script. Making one checks that its file is valid, with no warning."""

    def __init__(self, script, arguments="", files=None, name="train.py"):
        for path, text in {name: script, **(files or {})}.items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(dedent(text))
        self.draft = draft_sweep(Path(name), shlex.split(arguments))
        self.text = file_text(self.draft)
        Path("sweep.yaml").write_text(self.text)
        loaded = load(Path("sweep.yaml"))
        self.sweep = loaded.sweep
        assert [*loaded.warnings, *code_warnings(self.sweep)] == [], self.text
        self.todo = " ".join(self.draft.doubts)

    @property
    def arguments(self):
        """The command's items after the program."""
        command = list(self.sweep.command or ["${program}", "${args}"])
        return command[command.index("${program}") + 1 :]

    @property
    def centres(self):
        """Each parameter's constant, or the middle of its range."""
        return {name: _centre(parameter) for name, parameter in self.sweep.parameters.items()}

    @property
    def metric(self):
        return self.sweep.metric.name, self.sweep.metric.goal


def _centre(parameter):
    if parameter.choices:
        return parameter.choices[-3] if len(parameter.choices) >= 3 else parameter.choices[0]
    return float(f"{(parameter.min * parameter.max) ** 0.5:.3g}")
