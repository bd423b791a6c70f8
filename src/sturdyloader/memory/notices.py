"""What the log says about memory."""

from sturdyloader.events.types import Notice
from sturdyloader.memory.sizes import Growth
from sturdyloader.platform.ranks import ProcessRef
from sturdyloader.text import private_text
from sturdyloader.text.units import size_text

_REPLACED = "replaced a worker"


def worker_over_limit(worker: ProcessRef, size: int, limit: int) -> Notice:
    text = (
        f"{worker}, has {size_text(size)}, over max_worker_memory={size_text(limit)}. It is being "
        "replaced."
    )
    return Notice(text, "over max_worker_memory", memory_action=_REPLACED, process=worker)


def worker_too_large(worker: ProcessRef, grown: int, limit: int) -> Notice:
    text = f"{worker}, has grown by {size_text(grown)}, and {_near(limit)}. It is being replaced."
    return Notice(text, "grown too large", memory_action=_REPLACED, process=worker)


def prefetching_less(freed: int, limit: int) -> Notice:
    text = f"{_near(limit)}, so the loader prefetches less, which frees {size_text(freed)}."
    return Notice(text, "prefetching less", memory_action="prefetched less")


def workers_at_once(count: int, workers: int, limit: int) -> Notice:
    text = f"{_near(limit)}, so only {count} of {workers} workers load at a time."
    if count == workers:
        text = "there is memory for all workers to load at once again."
    return Notice(text, "workers held back", memory_action="changed the workers at once")


def trainer_growing(grown: int, free: int, limit: int) -> Notice:
    text = (
        f"the trainer's own process has grown by {size_text(grown)} since the first batch, and the "
        f"job has {size_text(free)} of {size_text(limit)} left. Replacing workers cannot help. "
        "Look for batches, losses or outputs that it keeps."
    )
    return Notice(text, memory_action="saw the trainer grow")


def worker_growing(worker: ProcessRef, growth: Growth, free: int, longest: str) -> Notice:
    """`longest` is the path of the dataset's longest list or dict, if it has one."""
    template = "{worker}, has grown by {grown} and is still growing, and the job has {free} left. "
    if growth.allocates:
        template += "It keeps allocating, so the dataset probably leaks or fills a cache."
    else:
        template += (
            "It is copying pages that it shared with the trainer, as happens on reading a large "
            "Python list or dict. "
        )
        template += (
            "The longest is {path}. For a list, use {path} = sturdyloader.SharedList({path})."
            if longest
            else "Keep such records in a sturdyloader.SharedList."
        )
    sizes = {"grown": size_text(growth.grown), "free": size_text(free)}
    path = private_text.of_path(longest)
    text = private_text.formatted(template, worker=worker, path=path, **sizes)
    return Notice(text, memory_action="saw a worker grow", process=worker)


def _near(limit: int) -> str:
    return f"the job is close to its memory limit of {size_text(limit)}"
