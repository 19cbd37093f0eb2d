"""Tests the count of the CPU's memory."""

import pytest
import torch

from isobatch.memory import CpuMemory


def test_the_cpu_counter_follows_storages():
    memory = CpuMemory(limit=10_000)
    before = torch.ones(100)
    with memory.watch(lambda: [before], measure=True):
        made = torch.ones(1000)
        views = [made[:10], before.view(10, 10), made.mul_(2)]
        assert memory.used() == 4400
        del made, views
        assert (memory.used(), memory.peak()) == (400, 4400)
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(2500)
