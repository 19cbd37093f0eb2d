from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
HUBERT = REPOSITORY / "sweeps" / "hubert.yaml"


def public_data(name):
    folder = REPOSITORY.parent / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"the public {name} files are not beside this checkout")
    return folder
