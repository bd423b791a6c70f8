"""The signals that workers outlive, and what their exit codes mean."""

import sys

if sys.platform == "win32":
    from sturdyloader.platform.windows.signals import (
        CONTINUE,
        KILL,
        explain_ending,
        group_signals_blocked,
        set_up_worker,
        signal_name,
    )
else:
    from sturdyloader.platform.posix.signals import (
        CONTINUE,
        KILL,
        explain_ending,
        group_signals_blocked,
        set_up_worker,
        signal_name,
    )

__all__ = [
    "CONTINUE",
    "KILL",
    "explain_ending",
    "group_signals_blocked",
    "set_up_worker",
    "signal_name",
]
