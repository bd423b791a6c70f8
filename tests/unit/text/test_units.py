import pytest

from sturdyloader.text.units import GIB, counted, duration_text, number_text, size_text

pytestmark = pytest.mark.portable


def test_quantities_have_one_spelling():
    sizes = [size_text(size) for size in (1000, 1536, GIB, 2048 * GIB)]
    assert sizes == ["1000 bytes", "1.5 KiB", "1 GiB", "2 TiB"]
    durations = [duration_text(seconds) for seconds in (119, 120, 9000, 259_200)]
    assert durations == ["119.0 s", "2 min", "2.5 h", "3 days"]
    assert [number_text(number) for number in (1.2345, 65_530)] == ["1.23", "65,530"]
    assert (counted(1, "batch", "batches"), counted(2000, "death")) == ("1 batch", "2,000 deaths")
