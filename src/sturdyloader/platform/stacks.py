"""A worker's Python stacks, written where the trainer can read them after a crash or a hang."""

import sys

if sys.platform == "win32":
    from sturdyloader.platform.windows.stacks import StackLog
else:
    from sturdyloader.platform.posix.stacks import StackLog

__all__ = ["StackLog"]
