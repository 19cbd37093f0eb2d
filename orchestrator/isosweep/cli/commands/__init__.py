"""Commands and their flags. Each imports what it needs when it runs, so that `--help` is quick."""

import typer

from isosweep.cli.commands import agents, alone, results, steering, sweeps

app = typer.Typer(
    help="Hyperparameter sweeps for PyTorch Lightning whose results do not depend on the machine.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for group in (sweeps, agents, results, steering, alone):
    app.add_typer(group.app)
