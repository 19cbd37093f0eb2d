"""Fails as a torchaudio that was built for another torch does, and records that something has imported it."""

import os
from pathlib import Path

Path(os.environ["TORCHAUDIO_IMPORT_MARKER"]).touch()
raise OSError("libtorchaudio.so: undefined symbol")
