"""Nameless shared memory, which the system frees when its last user ends."""

import sys

if sys.platform == "win32":
    from sturdyloader.platform.windows.memory import (
        Mapping,
        Segment,
        error_number,
        explain_exception,
        explain_shortage,
    )
else:
    from sturdyloader.platform.posix.memory import (
        Mapping,
        Segment,
        error_number,
        explain_exception,
        explain_shortage,
    )

__all__ = ["Mapping", "Segment", "error_number", "explain_exception", "explain_shortage"]
