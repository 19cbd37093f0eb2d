"""Tests fetching LibriSpeech, from a server on loopback that has small archives in its place."""

import hashlib
import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from torchaudio.datasets import librispeech as stock

from isobatch import UsageError
from isobatch.recipes.hubert.corpus import librispeech
from isobatch.recipes.hubert.corpus.librispeech import download_librispeech
from support.hubert import clip_names, load_folder, write_files

PART = "train-clean-100"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            self.send_error(404)
            return
        content = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.max_bytes])


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.max_bytes = {}, [], None
        monkeypatch.setattr(librispeech, "_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Return a function that serves a part's archive, makes its checksum the expected one, and returns its bytes."""

    def publish(part, extra_member=None):
        write_files(tmp_path / "audio", 3, 1)
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            archive.addfile(tarfile.TarInfo("LibriSpeech/LICENSE.TXT"))
            archive.add(tmp_path / "audio", f"LibriSpeech/{part}/19/198")
            if extra_member:
                archive.addfile(extra_member)
        server.files[f"/{part}.tar.gz"] = content = buffer.getvalue()
        monkeypatch.setitem(librispeech._SHA256_BY_PART, part, hashlib.sha256(content).hexdigest())
        return content

    return publish


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


def entries(root):
    """Return the names of all that is in the root and its work folder, but for that folder and its lock."""
    return {path.name for path in (*root.iterdir(), *(root / ".download").iterdir())} - {".download", "lock"}


def test_the_checksums_are_those_that_torchaudio_has():
    expected = {url.rpartition("/")[2].removesuffix(".tar.gz"): sha256 for url, sha256 in stock._CHECKSUMS.items()}
    assert expected == librispeech._SHA256_BY_PART


def test_each_part_is_fetched_once_and_test_sets_are_not_trained_on(server, publish, root, tmp_path):
    parts = [PART, "dev-clean"]
    for part in parts:
        publish(part)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(download_librispeech, [root] * 3, [parts] * 3))
    assert server.requests == [f"/{part}.tar.gz" for part in parts] and entries(root) == set(parts)
    assert (root / PART / "19/198/1.wav").read_bytes() == (tmp_path / "audio/1.wav").read_bytes()
    corpus = load_folder(root)
    assert clip_names(corpus.train) | clip_names(corpus.validation) == {f"{PART}/19/198/{n}.wav" for n in range(3)}


@pytest.mark.parametrize(("fault", "reason"), [("missing", "404"), ("changed", "SHA-256"), ("cut short", "SHA-256")])
def test_a_failed_download_leaves_nothing_and_can_be_tried_again(server, publish, root, fault, reason):
    content = publish(PART)
    if fault == "missing":
        server.files.clear()
    elif fault == "changed":
        server.files[f"/{PART}.tar.gz"] = content + b"\0"
    else:
        server.max_bytes = len(content) // 2
    with pytest.raises(UsageError, match=rf"Cannot fetch {PART} .*{reason}.*put {PART}\.tar\.gz"):
        download_librispeech(root, [PART])
    assert entries(root) == set()
    server.max_bytes = None
    publish(PART)
    download_librispeech(root, [PART])
    assert entries(root) == {PART}


def test_an_archive_that_the_user_supplies_is_checked_and_what_a_killed_process_unpacked_is_not_used(
    server, publish, root
):
    content = publish(PART)
    write_files(root / ".download" / "LibriSpeech" / PART / "unfinished", 1, 1)
    archive = root / ".download" / f"{PART}.tar.gz"
    archive.write_bytes(content[:-1])
    with pytest.raises(UsageError, match=r"does not have the SHA-256.*Remove it"):
        download_librispeech(root, [PART])
    assert archive.exists() and not (root / PART).exists()
    archive.write_bytes(content)
    download_librispeech(root, [PART])
    assert server.requests == [] and entries(root) == {PART}
    assert [path.name for path in (root / PART).iterdir()] == ["19"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("LibriSpeech/../../../outside", tarfile.REGTYPE),
        ("{tmp_path}/outside", tarfile.REGTYPE),
        (f"LibriSpeech/{PART}/link", tarfile.SYMTYPE),
        (f"LibriSpeech/{PART}/link", tarfile.LNKTYPE),
        (f"LibriSpeech/{PART}/pipe", tarfile.FIFOTYPE),
    ],
)
def test_only_plain_files_inside_the_folder_are_unpacked(publish, root, tmp_path, name, kind):
    member = tarfile.TarInfo(name.format(tmp_path=tmp_path))
    member.type, member.linkname = kind, str(tmp_path / "outside")
    publish(PART, member)
    with pytest.raises(UsageError, match="is not a plain file"):
        download_librispeech(root, [PART])
    assert entries(root) == {f"{PART}.tar.gz"} and not (tmp_path / "outside").exists()


def test_an_unknown_part_is_refused_before_any_is_fetched(server, root):
    with pytest.raises(UsageError, match=r"no part 'train-100'.*train-960"):
        download_librispeech(root, [PART, "train-100"])
    assert server.requests == []
