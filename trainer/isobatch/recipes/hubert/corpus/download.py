"""Fetching LibriSpeech through torchaudio."""

import logging
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

import torchaudio

from isobatch.errors import UsageError
from isobatch.recipes.hubert.corpus.sources import LIBRISPEECH_TESTING, LIBRISPEECH_TRAINING

log = logging.getLogger("isobatch")

_PARTS = {part: (part,) for part in (*LIBRISPEECH_TRAINING, *LIBRISPEECH_TESTING)} | {"train-960": LIBRISPEECH_TRAINING}


def download(root: Path, wanted: Sequence[str]) -> None:
    """Each part appears in `root` whole or not at all. torchaudio would take a half-unpacked one for done."""
    if unknown := [part for part in wanted if part not in _PARTS]:
        raise UsageError(f"LibriSpeech has no part {unknown[0]!r}. Use one of: {', '.join(_PARTS)}.")
    work = root / ".download"
    for part in (part for name in wanted for part in _PARTS[name]):
        if (root / part).is_dir() or (root / "LibriSpeech" / part).is_dir():
            continue
        log.info("Fetching LibriSpeech's %s into %s.", part, root)
        try:
            shutil.rmtree(work / "LibriSpeech", ignore_errors=True)
            work.mkdir(parents=True, exist_ok=True)
            torchaudio.datasets.LIBRISPEECH(work, part, download=True)
            (work / "LibriSpeech" / part).rename(root / part)
        except (OSError, RuntimeError, EOFError, tarfile.TarError) as error:
            raise UsageError(
                f"Cannot fetch {part} ({error}). Try again, or put {part}.tar.gz "
                f"from https://www.openslr.org/12 in {work}."
            ) from None
        (work / f"{part}.tar.gz").unlink()
    shutil.rmtree(work / "LibriSpeech", ignore_errors=True)
