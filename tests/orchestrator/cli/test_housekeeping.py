"""`sweep list`, `delete` and `backup`, beside a real controller."""

import hashlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest
from typer.testing import CliRunner

from isosweep.cli.commands import app
from isosweep.errors import InputError, SweepError
from isosweep.protocol.operator_api import Submission
from isosweep.search.study import open_storage
from isosweep.storage.code_store import CodeStore
from support.service import request, sweep

CODE = b"an archive"
DIGEST = hashlib.sha256(CODE).hexdigest()


@pytest.fixture
def run(service, monkeypatch):
    monkeypatch.setenv("SWEEP_HOME", str(service.home.home))

    def run(*arguments, **options):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False, **options)
        return json.loads(result.stdout)

    return run


def lease(service):
    versions = service.agent.lease(request()).code_versions
    return service.lease(code={version.key: None for version in versions})


def finished(service, name, weights):
    service.operator.upload_code(DIGEST, CODE)
    service.operator.submit(Submission(sweep=sweep(name=name, run_cap=1, ship_code=True), archive=DIGEST))
    held = lease(service)
    service.agent.add_log(held.token, 0, b"output")
    service.upload(held, 1, weights, resumable=False, is_result=True)
    service.complete(held)


def test_a_deleted_sweep_leaves_nothing_and_takes_nothing_of_anothers(service, run):
    home = service.home.home
    finished(service, "a", b"a" * 1000)
    finished(service, "b", b"b" * 50)
    service.submit(name="open")
    sizes = {row["name"]: row["bytes"] for row in run("list")}
    assert sizes == {"a": 1000 + len(CODE + b"output"), "b": 50 + len(CODE + b"output"), "open": 0}
    for answer, message in (("", "add --yes"), ("n\n", "Nothing was deleted"), ("\n", "Nothing was deleted")):
        with pytest.raises(SweepError, match=message):
            run("delete", "a", input=answer)
    with pytest.raises(InputError, match="has not ended"):
        service.operator.delete("open")

    assert run("delete", "a", input="y\n")["bytes"] == sizes.pop("a") - len(CODE)
    assert {row.name: row.bytes for row in service.operator.sweeps()} == sizes
    storage = open_storage(service.database)
    assert sorted(optuna.get_all_study_names(storage)) == ["b", "open"]
    storage.engine.dispose()
    run("delete", "b", "--yes")
    assert [path for pattern in ("checkpoints/*/*", "logs/trials/*", "code/*") for path in home.glob(pattern)] == []
    assert service.submit(name="a").name == "a" and service.trials("a") == []


def test_copies_of_shipped_code_belong_to_one_sweep_and_the_last_releases_to_all(service, run):
    home = service.home.home
    finished(service, "a", b"")
    finished(service, "b", b"")
    keys = {name: service.operator.sync_manifest(name).key for name in "ab"}
    copies = {name: CodeStore(home).copy_dir(key, DIGEST, "start") for name, key in keys.items()}
    released = home / "projects" / f"{DIGEST[:12]}-0123abcd"
    before = run("list")[0]["bytes"]
    for folder, size in ((copies["a"], 1000), (copies["b"], 200), (released, 30)):
        folder.mkdir(parents=True)
        (folder / "cache").write_bytes(b"x" * size)
    assert [row["bytes"] - before for row in run("list")] == [1030, 230]

    assert run("delete", "a", "--yes")["bytes"] == 1000 + len(b"output")
    assert set((home / "projects").iterdir()) == {copies["b"], released}
    run("delete", "b", "--yes")
    assert list((home / "projects").iterdir()) == []


def test_a_backup_is_whole_while_a_trial_replaces_its_checkpoints(service, run, tmp_path_factory):
    finished(service, "ended", b"weights")
    service.submit(name="open")
    held = service.lease()
    is_done = threading.Event()

    def keep_saving():
        for update in itertools.count(1):
            service.upload(held, update, b"x" * update)
            if is_done.wait(0.3):
                break

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(keep_saving)
        try:
            backups = [run("backup", tmp_path_factory.mktemp("backup")) for _ in range(5)]
        finally:
            is_done.set()
        saving.result()
    assert all(sorted(backup["sweeps"]) == ["ended", "open"] and not backup["missing"] for backup in backups)
    folder = backups[-1]["path"]
    with pytest.raises(InputError, match="already exists"):
        run("backup", folder)

    restored = {"SWEEP_HOME": folder, "SWEEP_DB": None}
    run("best", "ended", "--checkpoint", service.home.home / "best", env=restored)
    assert (service.home.home / "best").read_bytes() == b"weights"
    assert run("list", env=restored)[0] == run("list")[0]
    assert optuna.load_study(study_name="ended", storage=f"sqlite:///{folder}/sweeps.db").best_value == 1
    run("delete", "ended", "--yes", env=restored)
    assert service.status("ended").state == "finished"


def test_shipped_code_needs_the_operators_token_and_its_own_digest(service):
    with pytest.raises(InputError, match="damaged"):
        service.operator.upload_code(DIGEST, b"other")
    with pytest.raises(InputError, match="has not been uploaded"):
        service.operator.submit(Submission(sweep=sweep(ship_code=True), archive=DIGEST))
    service.operator.upload_code(DIGEST, CODE)
    assert b"".join(service.agent.code_archive(DIGEST)) == CODE
    with pytest.raises(InputError, match="operator's token"):
        service.agent._call("PUT", f"code/{DIGEST}", content=CODE)
