"""Tests what is deleted with the work folders that killed agents and programs have left."""

from types import SimpleNamespace

import pytest

from isosweep import temporary_files
from isosweep.agent.context import delete_abandoned_folders
from isosweep.host import host_id


@pytest.mark.parametrize(("prefix", "is_deleted"), [("", True), ("trial-", False)], ids=["agent", "program"])
def test_only_an_agents_folder_names_files_to_delete(tmp_path, prefix, is_deleted):
    abandoned = tmp_path / "work" / f"{prefix}{host_id()}-1"
    (abandoned / "folder").mkdir(parents=True)
    abandoned.with_suffix(".lock").touch()
    file = tmp_path / "outside.yaml"
    file.touch()
    temporary_files.record(abandoned / "folder", file)

    delete_abandoned_folders(SimpleNamespace(home=tmp_path))
    assert not abandoned.exists()
    assert file.exists() != is_deleted
