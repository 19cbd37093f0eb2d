"""A migrated database, with its reader and its writer."""

from contextlib import closing

import pytest

from isosweep.storage.database import own_database
from isosweep.storage.reader import Reader
from isosweep.storage.writer import Writer


@pytest.fixture
def store(database):
    with own_database(database) as engine, closing(Reader(database)) as reader:
        yield reader, Writer(engine), engine
