"""Tests the cache of prepared corpora."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import soundfile

from isobatch import UsageError
from isobatch.recipes.hubert.corpus.cache import make_folder_once
from support.hubert import chirp, clip_names, load_folder, write_files


def test_labels_are_cached_until_the_audio_changes_and_serve_a_copy_of_it(tmp_path):
    here = tmp_path / "here"
    write_files(here, 20, 0.5)
    first = load_folder(here)
    made_at = (first.folder / "index.json").stat().st_mtime_ns
    copy = load_folder(shutil.copytree(here, tmp_path / "there", copy_function=shutil.copy))
    assert (copy.folder / "index.json").stat().st_mtime_ns == made_at and copy.train.roots[0] == tmp_path / "there"
    assert load_folder(here, cache=str(tmp_path / "cache")).fingerprint == first.fingerprint
    assert clip_names(load_folder(here, seed=1).validation) != clip_names(first.validation)
    soundfile.write(here / "0.wav", chirp(8000, 0.5)[::-1], 8000)
    assert load_folder(here).fingerprint != first.fingerprint


def test_a_folder_is_filled_once_and_a_failure_leaves_none(tmp_path):
    def failing(folder):
        raise OSError(28, "No space left on device")

    def make(folder):
        made.append(folder)
        (folder / "whole").touch()

    def ask(_):
        together.wait()
        return [path.name for path in make_folder_once(tmp_path / "x", make, "x").iterdir()]

    made = []
    together = threading.Barrier(4)
    with pytest.raises(UsageError, match="No space left"):
        make_folder_once(tmp_path / "x", failing, "x")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [["whole"]] * 4
    assert len(made) == 1
