"""The manual's own commands for a backup, while a sweep runs."""

import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from isosweep.protocol.agent_api import Report
from isosweep.storage.database import Database
from support.paths import REPOSITORY
from support.service import Service

pytestmark = pytest.mark.service


def test_the_backup_works_while_a_trial_reports_and_restores_to_another_path(shell, monkeypatch):
    if not (shutil.which("sqlite3") and shutil.which("rsync")):
        pytest.skip("needs sqlite3 and rsync")
    monkeypatch.setenv("WANDB_MODE", "offline")
    manual = (REPOSITORY / "docs" / "service.md").read_text().partition("## Backing up")[2]
    commands = re.search(r"(?s)```sh\n(.*?)```", manual)[1].replace("/backup", str(shell.folder / "backup"))
    (shell.folder / "backup").mkdir()
    shell.home.mkdir()
    is_done = threading.Event()

    def keep_reporting(service, held):
        for step in range(10**6):
            service.agent.report(held.token, Report(step=step, value=1, updates=step))
            if is_done.wait(0.01):
                break

    with Service(shell.home, Database(str(shell.home / "sweeps.db"))) as service, ThreadPoolExecutor(1) as pool:
        service.submit()
        service.upload(held := service.lease(), 1, b"weights", resumable=False, is_result=True)
        service.complete(held)
        reporting = pool.submit(keep_reporting, service, service.lease())
        try:
            for _ in range(40):
                subprocess.run(["sh", "-ec", commands], env=shell.env, check=True)
        finally:
            is_done.set()
        reporting.result()
        restored = {"SWEEP_HOME": str(shell.folder / "backup" / "state")}
        shutil.copy(shell.folder / "backup" / "sweeps.db", restored["SWEEP_HOME"])
        shell.run("best", "--checkpoint=best", env=restored)
        shell.run("cancel", env=restored | {"WANDB_MODE": "offline"})
        assert (shell.folder / "best").read_bytes() == b"weights" and service.status().state == "running"
