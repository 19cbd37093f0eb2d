import pytest

from isobatch.adapters.plain.loop import LOOP
from support.plain_loops import ROWS_SEEN


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    ROWS_SEEN.clear()
    yield
    LOOP.close()
