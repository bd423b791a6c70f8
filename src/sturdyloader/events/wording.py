"""What is said of each event, on the console and in the run log."""

import textwrap

from sturdyloader.events import types as events
from sturdyloader.policy import spelt
from sturdyloader.units import size_text

_START_METHODS = {
    "clean": "{reason}, so workers start in a clean interpreter. Its modules were compared with "
    "the trainer's, and are the same. {fork} turns this off.",
    "fork": "{reason}, but workers have to be forked. {obstacle}",
    "fresh": "each worker starts in a new interpreter, which is slower, because {reason}.",
}
_LEFT_TO_WAIT = (
    " It may only be waiting, as for storage or a lock, so it is left to. The setting hang_timeout "
    "would limit that."
)
_RELAUNCH = {
    True: "Starting it again.",
    False: "Starting it again, with the dataset as it is now. No change to that was found, but not "
    "all of it can be compared.",
}


def word(event: events.Event) -> tuple[str, str] | None:
    """Return what a flood of such events is counted under, if anything, and the text."""
    who = event.process
    match event:
        case events.WorkerDied():
            sequel = "" if event.is_final else " It is being replaced."
            return event.cause, f"{who}, {death_summary(event)}.{sequel}{death_details(event)}"
        case events.WorkerRetired(is_for_job=True):
            text = f"{who}, has grown by {size_text(event.memory)}, and {_near(event.limit)}."
            return "grown too large", f"{text} It is being replaced."
        case events.WorkerRetired():
            size, limit = size_text(event.memory), size_text(event.limit)
            text = f"{who}, has {size}, over max_worker_memory={limit}. It is being replaced."
            return "over max_worker_memory", text
        case events.SlotsReleased():
            text = f"{_near(event.limit)}, so the loader prefetches less, which frees"
            return "prefetching less", f"{text} {size_text(event.memory)}."
        case events.ConcurrencyChanged() if event.at_once == event.workers:
            return "workers held back", "there is memory for all workers to load at once again."
        case events.ConcurrencyChanged():
            text = f"{_near(event.limit)}, so only {event.at_once} of {event.workers} workers"
            return "workers held back", f"{text} load at a time."
        case events.TrainerGrowing():
            return "", (
                f"the trainer's own process has grown by {size_text(event.grown)} since the first "
                f"batch, and the job has {size_text(event.free)} of {size_text(event.limit)} left. "
                "Replacing workers cannot help. Look for batches, losses or outputs that it keeps."
            )
        case events.WorkerGrowing():
            return "", (
                f"{who}, has grown by {size_text(event.grown)} and is still growing, and the job "
                f"has {size_text(event.headroom)} left. {_cause_of_growth(event)}"
            )
        case events.WorkerSlow():
            text = f"{who}, has made no progress {event.activity} for {event.seconds:.3g} s."
            return "slow", text + _LEFT_TO_WAIT * event.is_left + indented(event.stack)
        case events.LauncherSlow():
            return "slow", f"{who}, has not started a worker for {event.seconds:.3g} s."
        case events.LauncherDied():
            sequel = "" if event.is_final else f" {_RELAUNCH[event.is_certain]}"
            return "launcher lost", launcher_summary(event) + sequel
        case events.StartRefused():
            return "start refused", f"{event.explanation} The others carry on meanwhile."
        case events.RingShort():
            text = f"the ring cannot grow to hold a batch of {size_text(event.needed)}, so "
            return "no room in the ring", f"{text}batches take a slower path. {event.explanation}"
        case events.JobEvent():
            kind, text = _job_problem(event)
            at = f", at {event.sample}" if event.sample else ""
            return kind, f"{who}{at}: {text}." if who else text
        case events.SameDraws():
            return "", (
                f"all workers draw the same random numbers from {event.path}, of which each "
                "has a copy. Seed it in worker_init_fn, from get_worker_info().seed."
            )
        case events.SampleSkipped():
            return "", f"leaving out {event.sample} in {who}: {event.cause}."
        case events.SampleReturned():
            return "", f"{event.sample} can be read again, and is no longer left out."
        case events.TaskFailed():
            return "", f"{event.task} failed: {event.cause}. The others go on."
        case events.StartMethodChanged():
            facts = vars(event) | {"fork": spelt("start_method", "fork")}
            return "", _START_METHODS[event.method].format_map(facts)
    return None


def _near(limit: int) -> str:
    return f"the job is close to its memory limit of {size_text(limit)}"


def _cause_of_growth(event: events.WorkerGrowing) -> str:
    if event.allocates:
        return "It keeps allocating, so the dataset probably leaks or fills a cache."
    text = (
        "It is copying pages that it shared with the trainer, as happens on reading a large "
        "Python list or dict."
    )
    if path := event.largest:
        fix = f"{path} = sturdyloader.SharedList({path})"
        return f"{text} The longest is {path}. For a list, use {fix}."
    return f"{text} Keep such records in a sturdyloader.SharedList."


def _job_problem(event: events.JobEvent) -> tuple[str, str]:
    if isinstance(event, events.SampleRetried):
        attempt = f"Retry {event.retry} of {event.retries} in {event.pause:g} s"
        return "retry", f"{event.cause}. {attempt}"
    if isinstance(event, events.StorageOutage):
        patience = f", for up to {event.patience:g} s" if event.patience else ""
        return "storage outage", (
            f"{event.cause}. Samples that were just read fail too, so the storage seems to be "
            f"away. Waiting for it{patience}"
        )
    if isinstance(event, events.MemoryLimitIgnored):
        return "over max_worker_memory", (
            f"it has {size_text(event.memory)} before its first batch, so replacing it would not "
            "help, and max_worker_memory is not enforced for it. Raise the limit or, for a stream "
            "that leaks as it is replayed, give that a state_dict()"
        )
    assert isinstance(event, events.InexactRecovery)
    return "inexact recovery", f"{event.cause}, so {event.way.value}"


def death_summary(event: events.WorkerDied) -> str:
    return f"{'hung' if event.hung else 'died'} ({event.cause}) {event.activity}"


def death_details(event: events.WorkerDied) -> str:
    return indented(event.stack) + (event.explanation and f"\n{event.explanation}")


def launcher_summary(event: events.LauncherDied) -> str:
    return f"{event.process}, {'hung' if event.hung else 'died'} ({event.cause})."


def indented(stack: str) -> str:
    return stack and "\n" + textwrap.indent(stack, "  ")
