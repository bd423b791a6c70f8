"""Starting processes, and tying them to the one that started them."""

import sys

if sys.platform == "win32":
    from sturdyloader.platform.windows.lifetime import (
        Family,
        become,
        die_with_parent,
        prepare_start,
        start_python,
    )
else:
    from sturdyloader.platform.posix.lifetime import (
        Family,
        become,
        die_with_parent,
        prepare_start,
        start_python,
    )

__all__ = [
    "Family",
    "become",
    "die_with_parent",
    "prepare_start",
    "start_python",
]
