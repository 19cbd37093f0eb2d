"""Runs a `sweep` command in this process, which is much quicker than starting it."""

import json

from typer.testing import CliRunner

from isosweep.cli.commands import app


class Commands:
    """Runs commands on one state folder. An error is raised, and not turned into an exit status."""

    def __init__(self, home, **env):
        self.home, self.env = home, {"SWEEP_HOME": str(home), **env}

    def run(self, *arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), env=self.env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def text(self, *arguments):
        return self.run(*arguments).stdout

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"), parse_constant=_refuse)

    def report(self):
        """Return the report without Plotly's own code."""
        page = self.home / "report.html"
        self.run("report", "-o", page)
        text, _plotly, figures = page.read_text().split("<script nonce=")
        return text + figures


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
