"""Kills `sweep delete` and `sweep backup` at one step after another, and checks what the next command leaves."""

import hashlib
import itertools
import multiprocessing
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing, contextmanager

import pytest
from sqlalchemy import Engine, event

from isosweep.client.errors import Unreachable
from isosweep.controller.listen import Listen
from isosweep.errors import InputError
from isosweep.protocol.operator_api import Submission
from isosweep.storage.code_store import CodeStore
from isosweep.storage.database import Database
from support.commands import Commands
from support.service import Service, checkpoint, request, sweep

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")]

FORK = multiprocessing.get_context("fork")  # A child then has nothing to import.


def add_sweep(service, name, url=None):
    """Add a sweep that has ended, with a log, a checkpoint, shipped code and a copy of that."""
    digest = hashlib.sha256(name.encode()).hexdigest()
    service.operator.upload_code(digest, name.encode())
    training = {"budget": {"updates": 1}, "checkpoint_url": url and str(url)}
    spec = sweep(name=name, run_cap=1, ship_code=True, training=training)
    service.operator.submit(Submission(sweep=spec, archive=digest))
    (version,) = service.agent.lease(request()).code_versions
    held = service.lease(code={version.key: None})
    service.agent.add_log(held.token, 0, b"output")
    if url is None:
        service.upload(held, 1, b"weights", resumable=False, is_result=True)
    else:
        record = checkpoint(held, 1, b"weights", resumable=False, is_result=True)
        write(url / service.operator.trial_checkpoints(name, 0).folder / record.name)
        service.agent.register(held.token, record)
    service.complete(held)
    write(CodeStore(service.home.home).copy_dir(version.sweep_key, digest, "start") / "cache")


def write(path):
    path.parent.mkdir(parents=True)
    path.write_bytes(b"weights")


class Place:
    """A state folder with the sweeps `kept`, `local` and `at-url`, and a folder for backups."""

    def __init__(self, folder):
        self.root, self._saved = folder / "place", folder / "saved"
        self.home, self.url, self.backups = (self.root / name for name in ("state", "url", "backups"))
        self.home.mkdir(parents=True)
        self.sweep = Commands(self.home)
        with self.controller() as service:
            for name, url in (("kept", None), ("local", None), ("at-url", self.url)):
                add_sweep(service, name, url)
        shutil.copytree(self.root, self._saved)

    def controller(self):
        return Service(self.home, Database(str(self.home / "sweeps.db")))

    def reset(self):
        shutil.rmtree(self.root)
        shutil.copytree(self._saved, self.root)

    def contents(self):
        """Return the sweeps, the studies, and all that the sweeps have on disk."""
        with closing(sqlite3.connect(self.home / "sweeps.db")) as database:
            queries = ("SELECT name FROM isosweep_sweeps", "SELECT study_name FROM studies")
            names = [sorted(name for (name,) in database.execute(query)) for query in queries]
        paths = [*self.home.glob("*/**/*"), *self.url.rglob("*")]
        return *names, sorted(path for path in paths if not path.name.startswith("incoming-"))

    def after(self, *command):
        """Return the contents after a command that is not killed."""
        self.reset()
        self.sweep.run(*command)
        contents = self.contents()
        self.reset()
        return contents


@pytest.fixture(scope="module")
def shared_place(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        yield Place(tmp_path_factory.mktemp("killed"))


@pytest.fixture
def place(shared_place):
    shared_place.reset()
    return shared_place


def signal_before(is_the_step, sent=signal.SIGKILL):
    """Send this process a signal before the first commit or change to a folder for which `is_the_step` is true."""

    def on_step(description):
        if is_the_step(description):
            os.kill(os.getpid(), sent)

    changes = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
    sys.addaudithook(lambda name, arguments: name in changes and on_step(f"{name} {arguments}"))
    event.listen(Engine, "commit", lambda _: on_step("commit"))


def step_number(number):
    steps = itertools.count()
    return lambda _: next(steps) == number


@contextmanager
def child(function):
    process = FORK.Process(target=function)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def is_killed(commands, is_the_step, *command):
    """Run a command in a process that is killed at that step, and return whether it got that far."""
    with child(lambda: (signal_before(is_the_step), commands.run(*command))) as process:
        process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def at(text):
    return lambda description: text in description


@pytest.mark.parametrize(
    ("name", "stride"), [("local", 4), *(pytest.param(name, 1, marks=pytest.mark.long) for name in ("local", "at-url"))]
)
def test_a_delete_that_is_killed_at_any_step_has_done_nothing_or_is_finished(place, name, stride):
    whole, gone = place.contents(), place.after("delete", name, "--yes")
    outcomes = []
    while is_killed(place.sweep, step_number(stride * len(outcomes)), "delete", name, "--yes"):
        place.sweep.run("status", "kept")
        outcomes.append([whole, gone].index(place.contents()))
        place.reset()
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.mark.parametrize("step", ["note.json", "projects", "attempt1-update1.ckpt"])
def test_deleting_again_finishes_the_files_at_a_url_too(place, step):
    gone = place.after("delete", "at-url", "--yes")
    assert is_killed(place.sweep, at(step), "delete", "at-url", "--yes")
    assert place.sweep.json("delete", "at-url", "--yes")["name"] == "at-url"
    assert place.contents() == gone and list(place.url.iterdir()) == []
    with pytest.raises(InputError, match="no sweep named"):
        place.sweep.run("delete", "at-url", "--yes")


def test_a_controller_that_is_killed_in_a_delete_leaves_the_rest_to_the_commands_of_both_machines(place, tmp_path):
    gone = place.after("delete", "at-url", "--yes")
    urls = FORK.SimpleQueue()

    def serve(is_the_step):
        with place.controller() as service:
            signal_before(is_the_step)
            urls.put(service.url)
            signal.pause()

    with child(lambda: serve(at(".zip"))), pytest.raises(Unreachable):
        token = (place.home / "operator.token").read_text()
        remote = Commands(tmp_path, SWEEP_URL=urls.get(), SWEEP_TOKEN=token)
        remote.run("delete", "at-url", "--yes")
    place.sweep.run("list")
    assert list(place.url.iterdir()) != []  # The controller's machine opens no URL for another's command.

    with place.controller() as service:
        service.restart(listen=Listen(port=int(remote.env["SWEEP_URL"].rpartition(":")[2])))
        remote.run("list")
    assert place.contents() == gone and list(tmp_path.glob("*/*")) == []


def test_a_url_that_cannot_be_used_is_named_and_tried_again(place):
    (folder,) = place.url.iterdir()
    (folder / "attempt1-update2.ckpt").mkdir()  # Removing it as a file fails.
    assert "still to be deleted" in place.sweep.run("delete", "at-url", "--yes").stderr
    assert str(folder) in place.sweep.run("list").stderr
    (folder / "attempt1-update2.ckpt").rmdir()
    place.sweep.run("list")
    assert list(place.url.iterdir()) == [] and place.sweep.run("list").stderr == ""


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_command_on_another_database_goes_by_the_one_that_was_deleted_from(place, is_committed):
    expected = place.after("delete", "local", "--yes") if is_committed else place.contents()
    other = place.root / "other.db"
    shutil.copy(place.home / "sweeps.db", other)
    with closing(sqlite3.connect(other)) as database, database:
        database.execute("DELETE FROM isosweep_sweeps WHERE name = ?", ["kept" if is_committed else "local"])

    def is_the_step(description):
        has_note = any(place.home.glob("unfinished/*/note.json"))
        return ".zip" in description if is_committed else has_note

    assert is_killed(place.sweep, is_the_step, "delete", "local", "--yes")
    place.sweep.run("list", "--db", other)
    assert place.contents() == expected


def test_a_backup_that_is_killed_at_any_step_is_whole_or_cleared_up(place):
    before = place.contents()
    target = place.backups / "monday"
    outcomes = []
    while is_killed(place.sweep, step_number(2 * len(outcomes)), "backup", target):
        place.sweep.run("list")
        outcomes.append(list(place.backups.glob("*")))
        assert outcomes[-1] in ([], [target]) and place.contents() == before
        if outcomes[-1]:
            assert Commands(target).json("best", "local")["value"] == 1
            shutil.rmtree(target)
    assert [] in outcomes and [target] in outcomes


def test_a_backup_that_is_still_running_is_left_alone(place):
    def back_up():
        signal_before(at("monday"), signal.SIGSTOP)
        place.sweep.run("backup", place.backups / "monday")

    with child(back_up) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        place.sweep.run("backup", place.backups / "tuesday")
        os.kill(process.pid, signal.SIGCONT)
        process.join()
    assert process.exitcode == 0 and sorted(path.name for path in place.backups.iterdir()) == ["monday", "tuesday"]


def test_a_read_only_folder_is_read_as_it_is_and_its_next_backup_clears_up(place, shell):
    assert is_killed(place.sweep, at("monday"), "backup", place.backups / "monday")
    assert is_killed(place.sweep, at("projects"), "delete", "local", "--yes")
    folders = [place.home, *(path for path in place.home.rglob("*") if path.is_dir())]
    for folder in folders:
        folder.chmod(0o500)
    if os.geteuid() == 0:  # who may otherwise write anywhere
        shell.command = ["setpriv", "--bounding-set=-dac_override", *shell.command]
    try:
        done = shell.run("backup", place.backups / "tuesday", env=place.sweep.env)
    finally:
        for folder in folders:
            folder.chmod(0o700)
    assert done.stderr == "" and [path.name for path in place.backups.iterdir()] == ["tuesday"]
