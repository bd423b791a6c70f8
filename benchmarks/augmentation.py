"""nnU-Net's batches a second, end to end, from the stock augmenter and from ours.

All get the same seeds, and are timed over the same number of batches.
"""

import argparse
import functools
import logging
import statistics
import tempfile
import warnings

import blosc2
import numpy as np
import threadpoolctl
import torch
from contenders import ours, stock
from measuring import apart, memory, speed
from nnunet_pipelines import PIPELINES
from workloads import Workload

from sturdyloader import NonDetMultiThreadedAugmenter, Policy

COLUMNS = (
    *("Pipeline", "Stock", "Ours", "Range", "The limit"),
    *("Ours ÷ stock", "Stock, peak MiB", "Ours, peak MiB"),
)


class Unaugmented:
    """The limit: read one patch for each sample, and nothing else. The worker writes them once."""

    def __init__(self, pipeline, folder):
        self.pipeline, self.folder = pipeline, folder

    def set_thread_id(self, worker):
        pass

    def __next__(self):
        patch, crops = (1, *self.pipeline.patch)[-3:], []
        for case in np.random.randint(2, size=self.pipeline.batch_size):
            starts = np.random.randint(np.subtract(self.pipeline.shape, patch) + 1).tolist()
            box = slice(None), *(slice(a, a + n) for a, n in zip(starts, patch, strict=True))
            for name in f"case{case}.b2nd", f"case{case}_seg.b2nd":
                crops.append(
                    torch.from_numpy(blosc2.open(f"{self.folder}/{name}", "r", mmap_mode="r")[box])
                )
        return crops


def compare(name, options):
    pipeline = PIPELINES[name]
    with tempfile.TemporaryDirectory() as folder:
        apart(pipeline.write_cases, folder)
        real, bare = (
            Workload(source=s) for s in (pipeline.source(folder), Unaugmented(pipeline, folder))
        )
        fast = functools.partial(ours, fast_augmentation="on")

        def rates(contender, workload, rounds):
            arguments = contender, workload, options.workers, 0, options.batches
            return sorted(apart(speed, *arguments)["rate"] for _ in range(rounds))

        # The stock one runs for so long that one round evens out the machine's noise.
        own = rates(fast, real, 2)
        (slow,) = rates(stock, real, 1)
        own, limit = sorted(own + rates(fast, real, 3)), rates(ours, bare, 3)[1]
        peaks = [memory(each, real, options.workers, 0, 10)[0] for each in (stock, fast)]
    rate = statistics.median(own)
    cells = [f"{each:.3g}" for each in (slow, rate)]
    cells += f"{own[0]:.3g} to {own[-1]:.3g}", f"{limit:.3g}", f"{rate / slow:.1f}"
    print("|", " | ".join([name, *cells, *(f"{peak:,.0f}" for peak in peaks)]), "|", flush=True)


def costs(name, options):
    """What a seed and the checks cost, as medians of alternating runs."""
    variants = {"Default": {}, "With a seed": {"seed": 7}, "No checks": {"nnunet_checks": False}}
    with tempfile.TemporaryDirectory() as folder:
        apart(PIPELINES[name].write_cases, folder)
        workload = Workload(source=PIPELINES[name].source(folder))
        rates = {each: [] for each in variants}
        for seed in range(9):
            for each, settings in (variants | {"With a seed": {"seed": seed}}).items():
                contender = functools.partial(unseeded, Policy(**settings))
                arguments = contender, workload, options.workers, 0, 3 * options.batches
                rates[each].append(apart(speed, *arguments)["rate"])
    print(f"{name}:", *(f"{each} {statistics.median(rates[each]):.1f}/s." for each in variants))


def unseeded(policy, workload, workers, _):
    return NonDetMultiThreadedAugmenter(workload.source, None, workers, 6, policy=policy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipelines", nargs="*", help=f"default: {', '.join(PIPELINES)}")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--costs", action="store_true", help="of a seed and of the checks")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("sturdyloader").setLevel(logging.WARNING)
    torch.set_num_threads(1)  # OpenMP's threads do not survive the forks that keep runs apart
    threadpoolctl.threadpool_limits(1)
    if options.costs:
        for name in options.pipelines or ["3 labels", "validation"]:
            costs(name, options)
        return
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for name in options.pipelines or PIPELINES:
        compare(name, options)


if __name__ == "__main__":
    main()
