"""Each Python compiles these statements in its own way."""

import pytest

from sturdyloader.objects import bytecode
from sturdyloader.objects.bytecode import Use


@pytest.mark.parametrize(
    ("statement", "name", "use"),
    [
        ("self.n += 1", "n", Use.COUNT),
        ("self.n += 1 if i else 2", "n", Use.COUNT),
        ("self.n += len([x for x in i if x])", "n", Use.COUNT),
        ("self.n = (i + self.n) % 7", "n", Use.COUNT),
        ("self.n = i // 7", "n", Use.ASSIGN),
        ("self.n = max(i[i:], self.n)", "n", Use.ASSIGN),
        ("self.d[i] += len(i)", "d", Use.COUNT_ITEM),
        ("self.d[str(i)] = self.d.get(str(i), 0) + 1", "d", Use.COUNT_ITEM),
        ("self.d[self.n] = self.e[i] + 1", "d", Use.ASSIGN_ITEM),
        ("self.d.append(i)", "d", Use.ADD),
        ("del self.d[str(i)]", "d", Use.REMOVE),
        ("return str(i) not in self.d", "d", Use.TEST),
        ("return len(self.d)", "d", Use.TEST),
        ("return 1 if self.d else 2", "d", Use.TEST),
    ],
)
def test_a_count_is_told_from_other_uses(statement, name, use):
    exec(f"def method(self, i):\n    i[0] = self.labels[i]\n    {statement}", scope := {})
    found = {each[1:] for each in bytecode.uses("Data", scope["method"].__code__)}
    assert found == {(("Data", name), use)}


@pytest.mark.parametrize("scan", ["sorted(self.d)", "random.choice(self.d)", "choice(self.d)"])
def test_going_through_a_container_is_noticed(scan):
    source = f"import random\ndef method(self, i):\n    return {scan}, len(self.e), self.f[i]"
    exec(source, scope := {})
    assert [name for _, name in bytecode.scans("Data", scope["method"].__code__)] == [("Data", "d")]


def test_what_is_only_logged_or_raised_is_not_read():
    def method(self, index):
        print(f"{self.printed}")
        self.log.warning("%d", len(self.logged))
        if self.tested:
            raise OSError(self.raised)
        self.info[index].append(self.kept)

    read = {name for _, (_, name) in bytecode.reads("Data", method.__code__)}
    assert read - {"append"} == {"tested", "info", "kept"}  # from 3.12, a method is an attribute
