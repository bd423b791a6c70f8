"""Private two-ended channels that carry whole messages and handles, and waiting on them."""

import sys

if sys.platform == "win32":
    from sturdyloader.platform.windows.channel import Channel, Waker, wait
else:
    from sturdyloader.platform.posix.channel import Channel, Waker, wait

__all__ = ["Channel", "Waker", "wait"]
