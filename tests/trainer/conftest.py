"""Defines the fixture that stops the persistent workers of a test's loaders."""

import pytest
from torch.utils.data import DataLoader


@pytest.fixture
def stop_persistent_workers(monkeypatch):
    """Stop them as the test ends. The garbage collector would close their queues first, and wait 5 s for each."""
    iterators = []
    get_iterator = DataLoader._get_iterator

    def get_and_keep_iterator(loader):
        iterator = get_iterator(loader)
        if loader.persistent_workers:
            iterators.append(iterator)
        return iterator

    monkeypatch.setattr(DataLoader, "_get_iterator", get_and_keep_iterator)
    yield
    for iterator in iterators:
        iterator._shutdown_workers()
