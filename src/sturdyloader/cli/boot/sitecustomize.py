"""Found through PYTHONPATH by every Python that `sturdyloader run` starts, directly or not.

That may be any Python on the machine, so this file keeps to syntax that all of them can read.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install():
    # type: () -> None
    try:
        from sturdyloader import install
    except (ImportError, SyntaxError):
        sys.meta_path.insert(0, _Warner())
    else:
        install()


class _Warner:
    """Speaks up if an environment without sturdyloader turns out to load data."""

    warned = False

    def find_spec(self, name, *_):
        # type: (str, object) -> None
        if name == "torch.utils.data" and not self.warned:
            self.warned = True
            sys.stderr.write(
                "sturdyloader: not active, because it is not installed for " + sys.executable + "."
                " Install it in that environment.\n"
            )

    find_module = find_spec


def _run_the_hidden_sitecustomize():
    # type: () -> None
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    _run_the_hidden_sitecustomize()
finally:
    _install()
