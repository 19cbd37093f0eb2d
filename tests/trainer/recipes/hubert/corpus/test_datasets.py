"""Tests fetching LibriSpeech."""

import socket
import tarfile

import pytest

from isobatch import UsageError
from isobatch.recipes.hubert.corpus.datasets import download_librispeech
from support.hubert import clip_names, load_folder, write_files


@pytest.fixture
def no_network(monkeypatch):
    """Send downloads to a proxy that refuses every connection, so that nothing leaves this machine."""
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr("urllib.request._opener", None)
        yield


def test_librispeech_is_unpacked_by_torchaudio_and_its_test_sets_are_not_trained_on(tmp_path, no_network):
    root = tmp_path / "root"
    parts = ["train-clean-100", "dev-clean"]
    with pytest.raises(UsageError, match=r"Cannot fetch train-clean-100 .*put train-clean-100\.tar\.gz"):
        download_librispeech(root, parts)
    for part in parts:
        write_files(tmp_path / part, 3, 1)
        with tarfile.open(root / ".download" / f"{part}.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / part, f"LibriSpeech/{part}/19/198")
    for _ in range(2):
        download_librispeech(root, parts)
    corpus = load_folder(root)
    assert clip_names(corpus.train) | clip_names(corpus.validation) == {
        f"train-clean-100/19/198/{n}.wav" for n in range(3)
    }
    assert (root / "dev-clean" / "19").is_dir() and not list(root.rglob("*.tar.gz"))
