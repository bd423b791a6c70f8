"""The operating system: handles, shared memory, channels, signals, stacks and processes.

What differs between systems is written in `posix` and in `windows`, and chosen here. No other
package asks which system it is on. It imports only the basic modules.
"""

import os
import sys

# The tests set this variable to run on Linux what macOS and the BSDs run.
IS_LINUX = sys.platform == "linux" and not os.environ.get("_STURDYLOADER_PLAIN_POSIX")

CAN_FORK_AFTER_IMPORTS = IS_LINUX  # macOS's own libraries, which torch loads, do not survive it

if sys.platform == "win32":
    from sturdyloader.platform.windows import channel, lifetime, memory, signals, stacks
else:
    from sturdyloader.platform.posix import channel, lifetime, memory, signals, stacks

__all__ = ["lifetime", "memory", "signals"]

Channel = channel.Channel
Waker = channel.Waker
wait = channel.wait
Segment = memory.Segment
Mapping = memory.Mapping
error_number = memory.error_number
explain_shortage = memory.explain_shortage
StackLog = stacks.StackLog
