"""Time and peak memory of preparing ten times the audio, as ratios. Each run is a process of its own, with no cache.

The corpus is links to the given folder's files, and the time leaves out starting Python and importing.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import sklearn.cluster  # noqa: F401, as its import would count towards the smaller corpus's time

from common import begin
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus.cache import load_corpus
from isobatch.recipes.hubert.corpus.manifests import AudioSource
from isobatch.recipes.hubert.corpus.synthetic import write_synthetic_corpus


def prepare(root, cache):
    started = time.perf_counter()
    corpus = load_corpus(DataConfig(root=str(root), cache=str(cache)))
    hours = sum(int(clips.rows["frames"].sum()) for clips in (corpus.train, corpus.validation)) / 50 / 3600
    return hours, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measured(audio, copies, folder):
    for copy in range(copies):
        for name, _ in AudioSource(audio).files():
            (link := folder / "audio" / str(copy) / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(audio / name)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(prepare, folder / "audio", folder / "cache").result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, help="A folder of audio. Default: the synthetic corpus.")
    root, before = parser.parse_args().root, None
    begin()
    with tempfile.TemporaryDirectory() as name:
        if root is None:
            (root := Path(name, "synthetic")).mkdir()
            write_synthetic_corpus(root)
        for copies in (1, 10, 100):
            hours, seconds, memory = measured(root.resolve(), copies, Path(name, str(copies)))
            ratios = (
                f"; {seconds / before[0]:.1f} times as long, {memory / before[1]:.2f} times the memory"
                if before
                else ""
            )
            print(f"{hours:.2f} h: {seconds:.1f} s, {memory:.0f} MiB{ratios}")
            before = seconds, memory
