"""Tests `/healthz` while a SQLite database cannot be used."""

import resource
import sqlite3
import time
from contextlib import closing

import httpx
import psutil
import pytest

from isosweep.storage.database import Database
from support.shell import eventually


@pytest.fixture
def database(tmp_path):
    return Database(str(tmp_path / "sweeps.db"))


def status_of(url, path="healthz"):
    return httpx.get(f"{url}/{path}", trust_env=False).status_code


def test_a_file_that_is_overwritten_under_an_idle_controller(service):
    def overwrite(content):
        """The file is not emptied first, since SQLite would take it for a new database at that moment."""
        with service.database.file.open("r+b") as file:
            file.write(content)

    service.submit()
    content = service.database.file.read_bytes()
    overwrite(b"not a database" * 1000)
    eventually(lambda: status_of(service.url) == 503, 20)
    assert status_of(service.url, "metrics") == 200
    overwrite(content)
    eventually(lambda: status_of(service.url) == 200, 20)


def test_a_file_that_another_program_has_locked(service):
    with closing(sqlite3.connect(service.database.file, timeout=30)) as other:
        other.execute("BEGIN EXCLUSIVE")
        eventually(lambda: status_of(service.url) == 503, 20)
    eventually(lambda: status_of(service.url) == 200, 20)


def test_it_stays_unhealthy_for_as_long_as_writes_fail(shell):
    url = shell.serve()
    controller = shell.controller.process.real
    limits = controller.rlimit(psutil.RLIMIT_FSIZE)
    controller.rlimit(psutil.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    eventually(lambda: status_of(url) == 503, 20)
    deadline = time.monotonic() + 2
    eventually(lambda: status_of(url) != 503 or time.monotonic() > deadline)
    assert time.monotonic() > deadline
    controller.rlimit(psutil.RLIMIT_FSIZE, limits)
    eventually(lambda: status_of(url) == 200, 20)
