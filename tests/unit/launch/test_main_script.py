"""What a spawned process finds in `__main__`."""

import sys
import types

import pytest
from support import write_script

from sturdyloader.launch.main_script import import_of_main_defines

pytestmark = pytest.mark.portable

SCRIPT = """
    class Top:
        class Inner: ...

    if __name__ == "__main__":
        with open("file"):
            class Guarded: ...
        collate = lambda samples: samples
"""


@pytest.mark.parametrize(
    ("source", "defined"), [(SCRIPT, ["Top", "Top.Inner"]), ("class Top(", []), (None, [])]
)
def test_only_names_outside_the_main_guard_count(source, defined, tmp_path, monkeypatch):
    main = types.ModuleType("__main__")
    if source is not None:  # a notebook has no file
        main.__file__ = write_script(tmp_path, source)
    monkeypatch.setitem(sys.modules, "__main__", main)
    names = "Top", "Top.Inner", "Guarded", "collate"
    assert list(filter(import_of_main_defines, names)) == defined
