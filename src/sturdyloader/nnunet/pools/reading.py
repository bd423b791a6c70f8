"""Reading the images for a prediction: a task for each, where nnU-Net has processes and queues."""

import itertools
import multiprocessing
import queue
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sturdyloader.nnunet.pools.case_pool import Case, CasePool, case_text, without_ending
from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.policy import Policy


def obstacle(iterator: Callable[..., Any], configuration: Any) -> str | None:
    """Say why nnU-Net's own iterator must run.

    nnU-Net makes a preprocessor for each process, and we make one for each case. An edited
    preprocessor might keep something from one case to the next.
    """
    if edit := edit_in(iterator, still_run=("convert_labelmap_to_one_hot",)):
        return edit
    kind = configuration.preprocessor_class
    return edit_in(kind, "__init__", "run_case", "run_case_npy", imports=False)


def read_in_order(
    worker: Callable[..., None], per_case: int, arguments: Mapping[str, Any], policy: Policy
) -> Iterator[Any]:
    """Yield what nnU-Net's `worker` would queue. A case that fails is raised after the others.

    `arguments` are those of nnU-Net's iterator. The first `per_case` are lists, or None.
    """
    values = list(arguments.values())
    lists, shared = values[:per_case], values[per_case : per_case + 3]
    count, failure = len(lists[0]), None
    processes = min(count, arguments["num_processes"])
    context = multiprocessing.get_context("spawn")
    with CasePool(processes, context=context, policy=policy, module=worker.__module__) as pool:

        def submit(index: int) -> Any:
            own = [each if each is None else [each[index]] for each in lists]
            case = _describe(
                Case((worker, [*own, *shared], arguments["verbose"])), index, lists[0][index]
            )
            return pool.apply_async(read_case, case)

        waiting = map(submit, range(count))
        results = deque(itertools.islice(waiting, processes))
        while results:
            results[0].wait()
            results.extend(itertools.islice(waiting, 1))
            try:
                items = results.popleft().get()
            except Exception as error:
                failure = failure or error
            else:
                while items:
                    yield items.pop(0)
        if failure is not None:
            raise failure


def read_case(worker: Callable[..., None], args: list[Any], verbose: bool) -> list[Any]:
    """Return what `worker` queues. That is one item, unless it is patched in this process."""
    outbox: queue.Queue[Any] = queue.Queue()
    worker(*args, outbox, threading.Event(), threading.Event(), verbose)
    return [outbox.get() for _ in range(outbox.qsize())]


def _describe(case: Case, index: int, image: Any) -> Case:
    case.text = f"the reading of image {index}"
    if isinstance(image, list | tuple) and image:
        files = list(map(str, image))
        case.name = re.sub(r"_\d{4}$", "", without_ending(files[0]))
        case.text = f"the reading of {case_text(case.name, files)}"
    return case
