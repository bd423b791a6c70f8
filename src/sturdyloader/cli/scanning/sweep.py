"""Reading every sample in supervised workers."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from sturdyloader.bad_samples.findings import MALFORMED, Finding, ScanUsageError
from sturdyloader.cli.scanning.factory import Indexed, Streamed
from sturdyloader.dataloader.loader import DataLoader
from sturdyloader.errors import LoaderError, WorkerCrashed, WorkerHung
from sturdyloader.nnunet.scan.target import Cases
from sturdyloader.policy import Policy

Target = Cases | Indexed | Streamed


def sweep(target: Target, workers: int, timeout: float) -> Iterator[list[Finding] | None]:
    """Yield each sample's findings. A last item of None says that the rest cannot be reached."""
    results = _read(target, workers, timeout)
    malformed: list[list[Finding]] = []
    for findings in results:
        if not findings or findings[0].kind != MALFORMED:
            yield from (*malformed, findings)
            yield from results
            return
        malformed.append(findings)
        if len(malformed) == 20:
            break
    if malformed:  # no sample has the fields that were asked for, so the options are wrong
        raise ScanUsageError(f"{malformed[0][0].message}.")


def _read(target: Target, workers: int, timeout: float) -> Iterator[list[Finding] | None]:
    logging.getLogger("sturdyloader").setLevel(logging.ERROR)  # deaths become findings
    warnings.filterwarnings("ignore", "This DataLoader will create")
    is_stream = isinstance(target, Streamed)
    policy = Policy(on_error="raise", hang_timeout=timeout, max_restarts=10**9)
    if is_stream:
        policy = replace(policy, on_replay_failure="raise")
    else:  # what a dataset remembers does not make its samples good or bad
        policy = replace(policy, on_replay_failure="reseed", replay_timeout=1)
    with DataLoader[Any](
        cast(Any, target),
        batch_size=None,
        collate_fn=_as_it_is,
        num_workers=1 if is_stream else workers,  # a stream may not split itself between workers
        prefetch_factor=16,
        policy=policy,
    ) as loader:
        results = iter(loader)
        for index in itertools.count():
            try:
                findings = next(results)
            except StopIteration:
                if isinstance(target, Cases):
                    target.compare()
                return
            except (WorkerCrashed, WorkerHung) as error:
                if error.sample is None and not is_stream:
                    raise ScanUsageError(f"the scan cannot go on: {error}") from None
                findings = [Finding.fatal(error, target.file(index))]
                if is_stream:
                    yield from (_named(findings, index), None)
                    return
            except LoaderError as error:
                raise ScanUsageError(str(error)) from None
            except Exception as error:
                raise ScanUsageError(f"the dataset cannot be read: {error!r}") from None
            findings = findings and _named(findings, target.name(index))
            yield target.sift(findings) if isinstance(target, Cases) else findings


def _named(findings: list[Finding], sample: Any) -> list[Finding]:
    return [replace(finding, sample=sample) for finding in findings]


def _as_it_is(findings: Any) -> Any:
    return findings
