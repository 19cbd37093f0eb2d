"""Which parameters the best trials have in common."""

import warnings

import optuna
from optuna.importance import PedAnovaImportanceEvaluator

from isosweep.insight.axes import varied
from isosweep.insight.findings import ranked
from isosweep.protocol.chronicle import Chronicle
from isosweep.search.space import Space

FEWEST = 6
_LEADERS = 0.25


def importances(chronicle: Chronicle) -> dict[str, float]:
    """PED-ANOVA's shares, the largest first. It needs only the trials' order, so pruned ones count too."""
    trials, space = ranked(chronicle.sweep, chronicle.trials), Space(chronicle.sweep)
    names = [name for name in varied(trials) if len({repr(t.params[name]) for t in trials if name in t.params}) > 1]
    if len(trials) < FEWEST or len(names) < 2:
        return {}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    for rank, trial in enumerate(trials):
        point = space.point({name: trial.params[name] for name in names if name in trial.params})
        ranges = {name: space.searched[name] for name in point}
        study.add_trial(optuna.trial.create_trial(value=rank, params=point, distributions=ranges))
    with warnings.catch_warnings(action="ignore"):
        evaluator = PedAnovaImportanceEvaluator(target_quantile=_LEADERS)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
    return {name: float(share) for name, share in shares.items()}
