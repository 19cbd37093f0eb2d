"""Grid sweeps under a seeded rain of faults, against the same sweeps undisturbed. Needs root and PostgreSQL."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import chaos
from support.network import Network
from support.postgres import Postgres
from support.shell import Shell

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("trials", 200), ("faults", 140), ("agents", 4), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    os.environ.update(WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres() as postgres,
        Network() as network,
        Shell(Path(folder)) as shell,
    ):
        found = chaos.run(shell, postgres, network, **vars(options))
    print(f"{options.trials} trials and {found.faults.total()} faults in {found.seconds:.0f} s: {dict(found.faults)}")
    print(f"attempts by ending: {dict(found.attempts)}")
    print(f"lost: {found.lost}; recorded twice: {found.recorded_twice}")
    print(f"largest relative difference from the undisturbed value: {found.worst_difference:.1e}")
    print(f"the same for what {found.weights_checked} fetched weights give: {found.worst_weights:.1e}")
    print(f"files changed outside the trials' folders: {found.changed_files}")
    worst = max(found.worst_difference, found.worst_weights)
    sys.exit(bool(found.lost or found.recorded_twice or found.changed_files or worst > 1e-5))
