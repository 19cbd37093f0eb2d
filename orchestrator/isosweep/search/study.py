"""The sweep's Optuna study in the database, kept equal to our own record of its trials."""

import warnings
from collections.abc import Sequence

import optuna
from optuna.storages import RDBStorage
from optuna.trial import TrialState

from isosweep.search.space import Space
from isosweep.store.database import Database
from isosweep.store.rows import StoredTrial
from isosweep.sweepfile.schema import Sweep


def open_storage(database: Database) -> RDBStorage:
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return RDBStorage(database.with_password, engine_kwargs=database.options)


def study_names(storage: RDBStorage) -> list[str]:
    return optuna.get_all_study_names(storage)


class Study:
    """Our tables change first, so after a crash the study only has to catch up, which opening it does."""

    def __init__(self, storage: RDBStorage, sweep: Sweep, space: Space, trials: Sequence[StoredTrial]) -> None:
        self._storage, self._space = storage, space
        if sweep.name not in study_names(storage):
            storage.create_new_study([optuna.study.StudyDirection[sweep.objective.goal.upper()]], sweep.name)
        self._id = storage.get_study_id_from_name(sweep.name)
        self._length = next((n + 1 for n in reversed(range(len(trials))) if self._trial_id(n) is not None), 0)
        running = storage.get_all_trials(self._id, deepcopy=False, states=(TrialState.RUNNING,))
        self._reported = {trial.number: len(trial.intermediate_values) for trial in running}
        """For each trial that has not ended in the study, how many validations it has there."""
        for trial in trials:
            self.write(trial)

    def write(self, trial: StoredTrial) -> None:
        if trial.number >= self._length:
            self._storage.create_new_trial(self._id, self._space.frozen(trial))
            self._length += 1
            if not trial.has_ended:
                self._reported[trial.number] = len(trial.curve)
        elif trial.number in self._reported and (trial.has_ended or len(trial.curve) > self._reported[trial.number]):
            self._update(trial)

    def _update(self, trial: StoredTrial) -> None:
        trial_id, frozen = self._trial_id(trial.number), self._space.frozen(trial)
        assert trial_id is not None
        for step, value in list(frozen.intermediate_values.items())[self._reported[trial.number] :]:
            self._storage.set_trial_intermediate_value(trial_id, step, value)
        self._reported[trial.number] = len(trial.curve)
        if trial.has_ended:
            if "failure" in frozen.user_attrs:
                self._storage.set_trial_user_attr(trial_id, "failure", frozen.user_attrs["failure"])
            self._storage.set_trial_state_values(trial_id, frozen.state, frozen.values)
            del self._reported[trial.number]

    def _trial_id(self, number: int) -> int | None:
        try:
            return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)
        except KeyError:
            return None
