import pytest

from isobatch.units import parse_bytes


def test_memory_sizes():
    assert [parse_bytes(size) for size in (123, "2GiB", "1.5 mb", "4096", "1K")] == [123, 2**31, 1_500_000, 4096, 1000]
    for size in ("lots", "-1GiB", 0, True, "2 GiBs"):
        with pytest.raises(ValueError, match="such as 2GiB"):
            parse_bytes(size)
