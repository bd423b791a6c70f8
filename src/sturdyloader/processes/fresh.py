"""A worker in an interpreter of its own.

This imports nothing heavy, so that the user's script is the first to, as in a stock worker.
"""

import functools
import traceback

from sturdyloader.platform import Channel, lifetime, signals
from sturdyloader.platform.handles import Handle
from sturdyloader.processes import children


def run_worker(descriptor: int) -> None:
    """The main function of a worker that has no launcher."""
    channel = Channel(Handle.inherited(descriptor), blocking=True)
    with channel.first_message() as received:
        if received is not None:
            (trainer, user_code), witness = received
            signals.set_up_worker(witness)
            lifetime.die_with_parent(trainer)
            lifetime.mark_descendants()
            try:
                user_code.import_main()
            except Exception:
                traceback.print_exc()
                children.exit_quickly(run_exit_hooks=True, code=1)
    if (received := channel.receive()) is not None:
        load, handles = received
        load.apply_environment()
        descriptors = [handle.detach() for handle in handles]
        load.entry(channel, functools.partial(load.open_job, descriptors))
    children.exit_quickly(run_exit_hooks=True)
