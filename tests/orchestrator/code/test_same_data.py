import os

import pytest

from isosweep.code.same_data import LocalData, MissingDataError
from isosweep.protocol.agent_api import DataOffer
from support.folders import write


def read(folder, *paths):
    return LocalData(paths or ["data"], folder, folder, print)


def test_one_changed_byte_shows_although_size_and_time_are_the_same(tmp_path):
    file = write(tmp_path, {"data/a/b": "x" * 3_000_000}) / "data/a/b"
    reference, status = read(tmp_path).summary("first"), file.stat()
    write(tmp_path, {"data/.DS_Store": "", "data/a/._b": ""})
    assert read(tmp_path).difference(reference) is None
    file.write_text("x" * 1_234_567 + "y" + "x" * 1_765_432)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(tmp_path).difference(reference).endswith("that of first: data/a/b has other contents.")


def test_the_data_may_lie_elsewhere_behind_a_variable_and_links(tmp_path, monkeypatch):
    write(tmp_path, {"one/a": "1", "one/sub/b": "2", "two/a": "1", "disk/b": "2"})
    (tmp_path / "two/sub").symlink_to(tmp_path / "disk")
    (tmp_path / "two/circle").symlink_to(".")
    with pytest.raises(MissingDataError, match="DATA is not set"):
        read(tmp_path, "${envvar:DATA}")
    monkeypatch.setenv("DATA", "one")
    reference = read(tmp_path, "${envvar:DATA}").summary("first")
    monkeypatch.setenv("DATA", str(tmp_path / "two"))
    assert read(tmp_path, "${envvar:DATA}").difference(reference) is None
    with pytest.raises(MissingDataError, match=r"cannot read .*absent"):
        read(tmp_path, "absent")


def test_many_files_are_compared_by_folder(tmp_path):
    write(tmp_path, {f"data/{index % 3}/{index}": "" for index in range(2001)})
    reference = read(tmp_path).summary("first")
    (tmp_path / "data/1/1").unlink()
    assert list(reference.entries) == ["data/0", "data/1", "data/2"]
    assert read(tmp_path).difference(reference).endswith(": data/1 has other contents.")


def test_the_first_agents_data_becomes_the_sweeps_for_good(service, tmp_path):
    service.submit(same_data=["data"])
    first, second = (read(write(tmp_path / name, {"data": name})).summary(name) for name in ("first", "second"))
    assert service.agent.offer_data(DataOffer(sweep="s", digests=first)) == first
    assert service.restart().agent.offer_data(DataOffer(sweep="s", digests=second)) == first
