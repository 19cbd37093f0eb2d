"""A file is written whole, or not at all."""

import os
import stat

import pytest

from isosweep.files import atomic_write


def test_the_old_content_stays_until_the_block_ends(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_an_error_leaves_nothing_behind(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    with atomic_write(tmp_path / "token", mode=0o600) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    assert stat.S_IMODE((tmp_path / "token").stat().st_mode) == 0o600


def test_by_default_it_has_the_permissions_of_any_new_file(tmp_path):
    (tmp_path / "plain").touch()
    with atomic_write(tmp_path / "atomic"):
        pass
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_without_overwrite_the_first_to_finish_wins(tmp_path):
    path = tmp_path / "token"
    with atomic_write(path, overwrite=False) as slow:
        slow.write(b"slow")
        with atomic_write(path, overwrite=False) as quick:
            quick.write(b"quick")
    assert path.read_bytes() == b"quick"
    assert list(tmp_path.iterdir()) == [path]
