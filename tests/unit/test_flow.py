"""Caches and state as people write them. Each Python compiles these in its own way."""

import io
import random
import textwrap

import pytest

from sturdyloader.objects import graph
from sturdyloader.objects.loading_code import LoadingCode

HELPERS = """
def fill(self):
    self.x = load()
def fill_if_needed(self):
    if self.x is None:
        self.fill()
def has(self, key):
    return key in self.x
def put(self, key):
    self.x[key] = load(key)
def use(self):
    return self.x
def augment(self, i, randomize=True):
    if randomize:
        self.fill()
    return self.x
def remember(self, i, is_good):
    if is_good:
        self.x = i
    return self.x
def close(self):
    for file in self.x.values():
        file.close()
@property
def lazy(self):
    if self.x is None:
        self.x = load()
    return self.x
"""

HARMLESS = {
    "lookup": "if i not in self.x:\n self.x[i] = load(i)\nreturn self.x[i]",
    "early return": "if i in self.x:\n return self.x[i]\nv = self.x[i] = load(i)\nreturn v",
    "get": "v = self.x.get(i)\nif v is None:\n v = self.x[i] = load(i)\nreturn v",
    "walrus": "if (v := self.x.get(i)) is None:\n v = self.x[i] = load(i)\nreturn v",
    "KeyError": "try:\n return self.x[i]\nexcept KeyError:\n self.x[i] = load(i)\nreturn self.x[i]",
    "passed over": "try:\n return self.x[i]\nexcept KeyError:\n pass\nself.x[i] = v = i\nreturn v",
    "setdefault": "return self.x.setdefault(i, load(i))",
    "small ones": "if i in self.x:\n return self.x[i]\nif i < 9:\n self.x[i] = load(i)\nreturn i",
    "in a loop": "for j in i:\n if j not in self.x:\n  if j:\n   self.x[j] = 1\nreturn self.x[i]",
    "flags": "if not self.y[i]:\n self.x[i] = load(i)\n self.y[i] = True\nreturn self.x[i]",
    "first use": "if self.x is None:\n self.x = load()\nreturn self.x[i]",
    "or forced": "if self.x is None or self.force:\n self.x = load()\nreturn self.x[i]",
    "and enabled": "if self.x is None and self.on:\n self.x = load()\nreturn self.x[i]",
    "or": "self.x = self.x or load()\nreturn self.x[i]",
    "conditional value": "self.x = load() if self.x is None else self.x\nreturn self.x[i]",
    "hasattr": "if not hasattr(self, 'x'):\n self.x = load()\nreturn self.x[i]",
    "AttributeError": "try:\n v = self.x\nexcept AttributeError:\n v = self.x = load()\nreturn v",
    "key": "if self.y != i // 9:\n self.y, self.x = i // 9, load(i)\nreturn self.x[i]",
    "key set later": "if self.y != i:\n self.x = load(i)\nself.y = i\nreturn self.x[i]",
    "range": "if not self.y <= i < self.y + 9:\n self.y, self.x = i, load(i)\nreturn self.x[i]",
    "reopened": "if self.y != i:\n if self.x:\n  self.x.close()\n self.x = load(i)\n self.y = i",
    "under a lock": "with self.lock:\n if self.x is None:\n  self.x = load()\nreturn self.x[i]",
    "cursor": "while self.x < i:\n self.x += 1\nreturn self.x",
    "filled by a method": "if self.x is None:\n self.fill()\nreturn self.x[i]",
    "two methods deep": "self.fill_if_needed()\nreturn self.x[i]",
    "asked by a method": "if not self.has(i):\n self.put(i)\nreturn self.x[i]",
    "property": "return self.lazy[i]",
    "dropped after an error": "try:\n return self.lazy[i]\nexcept OSError:\n self.x = None",
    "reopened after an error": "try:\n return self.lazy[i]\nexcept OSError:\n self.fill()",
    "assigned first": "if i:\n self.x = load()\n return self.x",
    "assigned by a method": "if i:\n self.fill()\n return self.use()",
    "assigned by default": "return self.augment(i)",
    "fixed key": "if i:\n self.x['angle'] = load()\n return self.x['angle']",
    "cleared first": "self.x.clear()\nself.x.append(i)\nreturn self.x[0]",
    "largest so far": "self.x = max(self.x, i)",
    "warned once": "if not self.x:\n print(i)\nself.x = True\nreturn i",
    "any error": "try:\n v = self.x[i]\nexcept Exception:\n v = self.x[i] = load(i)\nreturn v",
    "closed first": "if self.x is not None:\n self.x.close()\nself.x = load(i)\nreturn self.x[0]",
    "position": "if self.x != i:\n self.file.seek(i)\nself.x = i + 1\nreturn self.file.read()",
    "message": "self.x += 1\nif self.x > 9:\n text = f'{self.x}'\n raise OSError(text)\nreturn i",
    "error file": "self.x.append(i)\nwith open('errors') as file:\n json.dump(self.x, file)",
    "limit": "self.x += 1\nif self.x > 9:\n raise OSError\nreturn i",
}

STATE = {
    "last good": "try:\n self.x = load(i)\nexcept OSError:\n pass\nreturn self.x",
    "swap": "self.x, i = i, self.x\nreturn i",
    "swap with a default": "i, self.x = self.x or 0, i\nreturn i",
    "previous": "v = self.x\nself.x = i\nreturn v",
    "previous if any": "v = i\nif self.x is not None:\n v = self.x\nself.x = i\nreturn v",
    "mode": "if i == 9:\n self.x = 2\nreturn self.x * i",
    "mode read first": "v = self.x\nif i == 9:\n self.x = 2\nreturn v",
    "flag": "v = 0 if self.x else i\nif i == 9:\n self.x = True\nreturn v",
    "weights": "try:\n return load(i)\nexcept OSError:\n self.x[i] = 0\n return draw(self.x)",
    "counts": "self.x[i] += 1\nreturn self.x[i]",
    "largest so far": "self.x = max(self.x, i)\nreturn i / self.x",
    "made on first use": "if self.x is None:\n self.x = []\nself.x.append(i)\nreturn self.x[0]",
    "beside a cache": "if self.y is None:\n self.y = load()\nself.x += 1\nreturn self.y[self.x]",
    "read by a method": "v = self.use()\nself.fill()\nreturn v",
    "test of an argument": "return self.remember(i, i > 9)",
    "test of a setting": "if self.on:\n self.x = i\nreturn self.x",
}

FILL = "if i not in self.x:\n{}\n self.x[i] = load(i)\nreturn self.x[i]"


def analysed(body, value=None):
    source = f"def __getitem__(self, i):\n{textwrap.indent(body, ' ')}\n{HELPERS}"
    exec(f"class Data:\n{textwrap.indent(source, ' ')}", scope := {"__name__": __name__})
    (dataset := scope["Data"]()).x = value
    nodes = [*graph.Walk({"dataset": dataset}, lambda _: False)]
    return LoadingCode(nodes), next(node for node in nodes if node.path == "dataset.x")


@pytest.mark.parametrize("name", HARMLESS)
def test_caches_scratch_values_and_statistics_are_no_history(name):
    code, node = analysed(HARMLESS[name])
    assert code.uses(node)
    assert not code.depends_on_history(node)


def test_a_connection_may_be_made_again_after_an_error():
    body = "try:\n return self.x.get(i)\nexcept OSError:\n self.fill()\nreturn self.x.get(i)"
    code, node = analysed(body, io.BytesIO())
    assert not code.depends_on_history(node)


def test_a_dict_may_take_an_item_back_after_a_hit():
    body = "v = self.x.pop(i, None)\nif v is None:\n v = load(i)\nself.x[i] = v\nreturn v"
    code, node = analysed(body, {})
    assert not (code.depends_on_history(node) or code.reads_earlier_items(node))


def test_a_transform_may_be_set_up_before_it_is_called():
    class Flip:
        def draw(self):
            self.x = random.random()

        def __call__(self, frame):
            return frame * self.x

    class Clips:
        def __getitem__(self, index):
            self.flip.draw()
            return [self.flip(frame) for frame in range(index)]

    (dataset := Clips()).flip = Flip()
    dataset.flip.x = 0.0
    nodes = {node.path: node for node in graph.Walk({"dataset": dataset}, lambda _: False)}
    assert not LoadingCode(nodes.values()).depends_on_history(nodes["dataset.flip.x"])


@pytest.mark.parametrize(
    ("body", "may_matter"),
    [
        ("path = self.x[i].strip()\nself.x[i] = path\nreturn path", False),
        ("self.put(i)\nreturn self.x[i]", False),
        ("if is_bad(i):\n self.put(i)\nreturn self.x[i]", True),
        ("if is_bad(i):\n self.other.put(i)\nreturn self.x[i]", False),
    ],
)
def test_only_a_write_that_some_samples_leave_out_escapes_the_checked_batch(body, may_matter):
    code, node = analysed(body, [""] * 100)
    assert code.sometimes_writes(node) == may_matter


@pytest.mark.parametrize("name", STATE)
def test_all_else_is(name):
    code, node = analysed(STATE[name])
    assert code.depends_on_history(node)


@pytest.mark.parametrize(
    ("step", "is_drawn"),
    [
        (" if len(self.x) > 9:\n  self.x.pop(next(iter(self.x)))", False),
        (" if sum(v.nbytes for v in self.x.values()) > 9:\n  return load(i)", False),
        (" size = sum(v.nbytes for v in self.x.values())\n if size > 9:\n  return load(i)", False),
        (" size = sum([v.nbytes for v in self.x.values()])\n if size > 9:\n  return i", False),
        (" print(list(self.x))", False),
        (" size = sum([v.nbytes for v in self.x.values()])\n log.debug('%s', size)", False),
        (" text = f'{list(self.x)}'\n if is_bad(i):\n  raise KeyError(text)", False),
        (" load(i).close()", False),
        (" pass\nif i % 9 == 0:\n for key in list(self.x):\n  del self.x[key]\nif i:", False),
        (" if is_bad(i):\n  return choice(list(self.x.values()))", True),
        (" if is_bad(i):\n  for v in self.x.values():\n   return v", True),
    ],
)
def test_measuring_a_cache_or_making_room_is_not_drawing_on_it(step, is_drawn):
    code, node = analysed(FILL.format(step))
    assert code.reads_earlier_items(node) == is_drawn


@pytest.mark.parametrize(
    ("body", "is_earlier"),
    [
        ("try:\n v = self.x[i] = load(i)\nexcept OSError:\n v = self.x[i - 1]\nreturn v", True),
        ("if is_bad(i):\n return self.x.get(i % 9, 0)\nself.x[i % 9] = load(i)", True),
        ("self.x[i] = load(i)\nreturn self.x[i]", False),
        ("self.put(i)\nreturn self.x[i]", False),
        ("self.x[i] = time()\nreturn i", False),
        ("v = self.x[i] = self.x.get(i) or load(i)\nreturn v", False),
        ("try:\n v = self.x.pop(i)\nexcept KeyError:\n v = load(i)\nself.x[i] = v", False),
        ("try:\n return self.x[i]\nexcept:\n self.x[i] = load(i)\nreturn self.x[i]", False),
        ("try:\n v = self.x[i]\nexcept Exception:\n v = self.x[i] = load(i)\nreturn v", False),
        *((body, False) for body in HARMLESS.values()),
    ],
)
def test_a_lookup_that_expects_no_miss_is_for_another_samples_item(body, is_earlier):
    code, node = analysed(body)
    assert code.reads_earlier_items(node) == is_earlier
