"""Each Python compiles these statements in its own way."""

import pytest

from sturdyloader.objects import bytecode


@pytest.mark.parametrize(
    ("statement", "name", "is_count"),
    [
        ("self.n += 1", "n", True),
        ("self.n += 1 if i else 2", "n", True),
        ("self.n += len([x for x in i if x])", "n", True),
        ("self.n = (i + self.n) % 7", "n", True),
        ("self.n = i // 7", "n", False),
        ("self.n = max(i[i:], self.n)", "n", False),
        ("self.d[i] += len(i)", "d[]", True),
        ("self.d[str(i)] = self.d.get(str(i), 0) + 1", "d[]", True),
        ("self.d[self.n] = self.e[i] + 1", "d", False),
        ("self.d.append(i)", "d", False),
    ],
)
def test_a_count_is_told_from_other_changes(statement, name, is_count):
    exec(f"def method(self, i):\n    i[0] = self.labels[i]\n    {statement}", scope := {})
    found = bytecode.changes("Data", scope["method"].__code__)
    assert set(found) == {(("Data", name), is_count)}
