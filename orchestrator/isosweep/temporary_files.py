"""Records the temporary files that a trial writes outside its work folder, so that they go even if it is killed."""

import os
from contextlib import suppress
from pathlib import Path

_RECORDS = "temporary-files"


def record(work_dir: Path, file: Path) -> None:
    """Note in the attempt's work folder that `file` must be deleted. Call it before the file is written."""
    with (work_dir / _RECORDS).open("ab") as records:
        records.write(os.fsencode(file.absolute()) + b"\0")


def delete_recorded(work_dir: Path) -> None:
    """Delete the files that the attempt with this work folder has recorded, as far as they can be deleted."""
    with suppress(OSError):
        # What follows the last separator is empty, or a path whose writing was cut short.
        for name in (work_dir / _RECORDS).read_bytes().split(b"\0")[:-1]:
            with suppress(OSError):
                Path(os.fsdecode(name)).unlink()
