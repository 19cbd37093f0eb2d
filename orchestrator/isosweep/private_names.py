"""Lists the private names on which `_compat` relies, by what needs them, and says what is lost where one has gone.

It needs only isobatch and the standard library, and imports the other libraries when it is asked about them.
"""

from dataclasses import dataclass

from isobatch import private_names, versions

TESTED = {**versions.TESTED, "submitit": "1.5", "wandb": "0.32"}
"""The latest version of each library that the tests have passed with."""


@dataclass(frozen=True)
class Feature:
    """Holds the names that one part of isosweep needs, and what happens without them."""

    consequence: str
    names: private_names.Names

    def problem(self) -> str | None:
        """Return which of the names have gone, with the versions found and the remedy, or None if all are there."""
        missing = private_names.missing_names(self.names)
        return " ".join(private_names.explain(missing, self.consequence, TESTED)) or None


TRIALS = Feature(
    "no trial can run",
    {
        "torch.utils._python_dispatch": "_disable_current_modes",
        "lightning.pytorch:Trainer": "_run",
        "lightning.pytorch.callbacks:LearningRateFinder()": "_early_exit",
        "lightning.pytorch.callbacks:ModelCheckpoint": "_ModelCheckpoint__resolve_ckpt_dir",
        "lightning.pytorch.loggers.csv_logs:ExperimentWriter": "_check_log_dir_exists",
        "lightning.pytorch.loggers.csv_logs:ExperimentWriter()": "metrics_file_path metrics_keys",
        "lightning.pytorch.loops:_TrainingEpochLoop()": "val_check_batch",
    },
)
WANDB_ONLINE = Feature(
    "runs are kept offline",
    {"wandb:Settings": "update_from_env_vars update_from_system_settings"},
)
WANDB_SWEEPS = Feature(
    "W&B gets the runs but no page for their sweep, without which `sweep sync` cannot deliver any",
    {
        "wandb:Api()": "_service_api",
        "wandb.apis.public.service_api:ServiceApi": "execute_graphql",
        "wandb:Settings.model_fields": (
            "x_graphql_retry_wait_max_seconds x_graphql_retry_wait_min_seconds x_graphql_timeout_seconds"
        ),
    },
)
WANDB_EARLY_RUNS = Feature(
    "a run that begins while W&B is making its sweep's page is left off that page",
    {"wandb.apis.public.sweeps": "_sweep_with_runs _upsert_sweep"},
)
WANDB_SYNC = Feature(
    "`sweep sync` cannot run",
    {"wandb:Settings.model_fields": "x_disable_meta x_disable_stats x_save_requirements"},
)
WANDB_WITH_BLOCKS = Feature(
    "a run that a script closes by leaving `with wandb.init()` gets its trial's value and tags only from `sweep sync`",
    {"wandb:Run": "_finish"},
)
SLURM_DRY_RUN = Feature("--dry-run cannot show the script", {"submitit.slurm.slurm": "_make_sbatch_string"})


def training_problems() -> list[str]:
    """Import torch and Lightning, and return why no trial can run with them, if that is so."""
    return private_names.library_problems() or _problems_of(TRIALS)


def wandb_problems() -> list[str]:
    """Import wandb, and return a message for each feature that it costs. No trial's result depends on any of them."""
    return _problems_of(WANDB_ONLINE, WANDB_SWEEPS, WANDB_EARLY_RUNS, WANDB_SYNC, WANDB_WITH_BLOCKS)


def _problems_of(*features: Feature) -> list[str]:
    return [problem for feature in features if (problem := feature.problem())]
