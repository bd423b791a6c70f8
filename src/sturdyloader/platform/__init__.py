"""The operating system: handles, shared memory, channels, signals and processes.

`channel`, `lifetime`, `memory`, `signals` and `stacks` offer what `posix` or `windows` implements.
Only this package asks which system it is on. It imports only the basic modules.
"""

import os
import sys

# The tests set this variable to run on Linux what macOS and the BSDs run.
IS_LINUX = sys.platform == "linux" and not os.environ.get("_STURDYLOADER_PLAIN_POSIX")

CAN_FORK_AFTER_IMPORTS = IS_LINUX  # macOS's own libraries, which torch loads, do not survive it
