"""Loading a batch that has failed again, in this process and with the same random draws."""

import base64
import contextlib
import json
import os
import pickle
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sturdyloader.bad_samples import checking
from sturdyloader.dataloader.dataset_job import DatasetJob
from sturdyloader.dataloader.map_job import MapJob
from sturdyloader.errors import LoaderError
from sturdyloader.protocol.samples import Indices
from sturdyloader.randomness.own_generators import OwnGenerators, RandomState
from sturdyloader.text import log
from sturdyloader.torch_private import base_iterators as torch_iterators
from sturdyloader.torch_private import worker_setup as torch_workers
from sturdyloader.transport import codec
from sturdyloader.transport.exceptions import add_note

_ATTRIBUTE = "_sturdyloader_batch"
_FORMAT, _VERSION = "sturdyloader batch", 1


class FailedBatch(NamedTuple):
    """It holds only what JSON can, so that it travels with its error and in a file."""

    dataset: str  # its class
    worker: int
    workers: int
    base_seed: int
    shared_seed: int | None
    indices: str  # a pickle, as base64
    draws: str  # likewise. Empty if they are not known


def remember(
    error: BaseException, job: DatasetJob, worker: int, index: Any, draws: RandomState | None
) -> None:
    with contextlib.suppress(Exception):  # the error itself matters more
        texts = (
            base64.b64encode(data).decode()
            for data in (
                codec.dumps(Indices.of(index).index),
                pickle.dumps(tuple(draws)) if draws else b"",
            )
        )
        seeds = job.base_seed, job.shared_seed
        batch = FailedBatch(type(job.dataset).__qualname__, worker, job.workers, *seeds, *texts)
        vars(error)[_ATTRIBUTE] = batch._asdict()


def save(error: BaseException, folder: str) -> None:
    """Write the file for a later process, and name it in the error."""
    name = f"sturdyloader_batch_{time.strftime('%Y%m%d-%H%M%S')}_{os.getpid()}_{id(error):x}.json"
    with contextlib.suppress(OSError, KeyError):
        content = {"format": _FORMAT, "version": _VERSION} | vars(error)[_ATTRIBUTE]
        Path(folder).mkdir(parents=True, exist_ok=True)
        (path := Path(folder, name)).write_text(json.dumps(content))
        add_note(error, f"sturdyloader: in a new process, call reproduce(loader, {str(path)!r}).")


def reproduce(loader: Any, error: "BaseException | str | os.PathLike[str]") -> Any:
    """Load the batch that `error` is about in this process, as its worker did, and return it.

    `error` is what a `DataLoader` with workers has raised, or the file that it names. A stream is
    read from the start of that worker's part. The generators are put back afterwards.
    """
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(f"reproduce takes a DataLoader, not a {type(loader).__name__}.")
    failed = _of_error(error) if isinstance(error, BaseException) else _of_file(Path(error))
    if (found := type(loader.dataset).__qualname__) != failed.dataset:
        raise LoaderError(f"that batch is of a {failed.dataset}, but this loader has a {found}.")
    batched = loader.batch_sampler is not None
    job = MapJob(loader.dataset, loader.collate_fn, (), batched, loader.drop_last)
    job.worker_init_fn, job.workers = loader.worker_init_fn, failed.workers
    job.base_seed, job.shared_seed = failed.base_seed, failed.shared_seed
    own, index = OwnGenerators(job.parts()), pickle.loads(base64.b64decode(failed.indices))
    own.with_devices = True  # seeding as a worker reaches them too
    with RandomState.preserved(own):
        try:
            job.become_worker(failed.worker)
            is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
            if failed.draws and not is_stream:
                RandomState(*pickle.loads(base64.b64decode(failed.draws))).restore(own)
            elif not is_stream:
                log.warn("that batch's random draws were too large to record, so these are others.")
            return _load(loader, index, is_stream=is_stream)
        finally:
            torch_workers.clear_worker_info()


def _load(loader: Any, index: Any, *, is_stream: bool) -> Any:
    fetcher, batch = torch_iterators.fetcher_of(loader), None
    while True:
        try:
            batch = fetcher.fetch(index)
        except StopIteration:
            if not is_stream:
                raise
            return batch
        checking.inspect(batch, checking.resolve(getattr(loader, "checks", None)))
        if not is_stream:
            return batch


def _of_error(error: BaseException) -> FailedBatch:
    if _ATTRIBUTE not in vars(error):
        raise LoaderError(
            f"this {type(error).__name__} is not about one batch of a DataLoader's worker. Without "
            "workers, the error's own traceback has the live frames: use pdb.post_mortem()."
        )
    return FailedBatch(**vars(error)[_ATTRIBUTE])


def _of_file(path: Path) -> FailedBatch:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] == _FORMAT and content["version"] > _VERSION:
            raise LoaderError(f"{path} is from a later release. Upgrade sturdyloader.")
        return FailedBatch(*(content[name] for name in FailedBatch._fields))
    except (ValueError, LookupError, TypeError):
        raise LoaderError(
            f"{path} is not a whole sturdyloader_batch file. Give the one that the error names."
        ) from None
