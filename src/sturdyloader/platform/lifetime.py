"""Starting processes, and tying them to the one that started them."""

import sys

if sys.platform == "win32":
    from sturdyloader.platform.windows.lifetime import (
        ProcessTree,
        die_with_parent,
        exec_command,
        prepare_start,
        start_python,
    )
else:
    from sturdyloader.platform.posix.lifetime import (
        ProcessTree,
        die_with_parent,
        exec_command,
        prepare_start,
        start_python,
    )

__all__ = [
    "ProcessTree",
    "die_with_parent",
    "exec_command",
    "prepare_start",
    "start_python",
]
