"""When growing workers are warned of."""

import pytest

from sturdyloader.memory.sizes import Growth

pytestmark = pytest.mark.portable

MIB = 1 << 20


@pytest.mark.parametrize(
    ("sizes", "headroom", "warns"),
    [
        (range(0, 2000, 100), 3000, True),
        (range(0, 2000, 100), 50_000, False),
        ([2000] * 20, 1000, False),
        ([100, 300, 200, 500] * 5, 3000, False),
    ],
    ids=["growing", "far from the limit", "one jump", "up and down"],
)
def test_only_growth_towards_the_limit_is_warned_of(sizes, headroom, warns):
    growth, warnings = Growth(0, 0), []
    for size in sizes:
        growth.observe(size * MIB, size * MIB)
        warnings.append(growth.is_alarming(size * MIB, headroom * MIB))
    assert any(warnings) == warns
