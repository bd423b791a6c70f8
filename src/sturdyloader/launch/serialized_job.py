"""A worker's job, serialised once for processes that are not forks of the trainer."""

import contextlib
import ctypes
import io
import multiprocessing.context
import pickle
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import cloudpickle
import numpy as np
import torch

from sturdyloader.errors import LoaderError
from sturdyloader.launch import preloading
from sturdyloader.launch.main_script import import_of_main_defines
from sturdyloader.platform import locks
from sturdyloader.platform.handles import Handle, reduce_pipe
from sturdyloader.torch_private import tensors as torch_tensors
from sturdyloader.transport import pickling

_inherited: list[int] = []


_MAIN = ("__main__", "__mp_main__")


def receive(descriptors: list[int]) -> None:
    """Call it before unpickling. The objects in the pickle take them over."""
    _inherited[:] = descriptors


def _inherited_at(index: int) -> int:
    return _inherited[index]


@dataclass(frozen=True)
class _DescriptorRef:
    """Unpickles as the number that a descriptor has in the worker."""

    index: int

    def __reduce__(self) -> Any:
        return _inherited_at, (self.index,)


@dataclass(frozen=True)
class _Descriptor:
    number: int

    def detach(self) -> int:
        return self.number


class HandleCollector:
    """Acts as the starting process for locks, queues and shared tensors, which ask for one."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.handles: list[Handle] = []

    def duplicate_for_child(self, descriptor: int) -> _DescriptorRef:
        self.handles.append(Handle.copy_of(descriptor))
        return _DescriptorRef(len(self.handles) - 1)

    @contextlib.contextmanager
    def spawning(self) -> Iterator[None]:
        context = cast(Any, multiprocessing.context)
        previous = context.get_spawning_popen()
        context.set_spawning_popen(self)
        try:
            yield
        finally:
            context.set_spawning_popen(previous)


@dataclass(frozen=True)
class SerializedJob:
    """`buffers` stay outside the pickle, so that workers forked from one launcher share them."""

    data: bytes
    buffers: list[bytearray]
    modules: list[str]  # that it names
    libraries: list[str]  # those of them that a launcher may import

    def open(self, descriptors: list[int]) -> Any:
        """Rebuild the job. Its objects take over `descriptors`."""
        receive(descriptors)
        unpickler = pickle.Unpickler(io.BytesIO(self.data), buffers=self.buffers)
        job = unpickler.load()
        for trainer_id, name_in_main, thing in unpickler.load():
            if isinstance(thing, type):
                pickling.adopt(thing, trainer_id)
            if name_in_main:  # so that pickles in either direction can name it
                sys.modules.setdefault(thing.__module__, sys.modules["__main__"])
                vars(sys.modules[thing.__module__]).setdefault(thing.__qualname__, thing)
        return job


Packed = tuple[SerializedJob, list[Handle], list[torch.UntypedStorage]]


def pack(job: Any, *, clean: bool) -> Packed:
    """Serialise `job`, and return the descriptors that travel with it and the storages it shares.

    A `clean` process does not import `__main__`, and shares only tensors that were already shared.
    """
    try:
        return _pack(job, clean)
    except Exception as error:
        path, part = pickling.unpicklable(job, "", lambda part: _pack(part, clean))
        raise LoaderError(
            f"{path.lstrip('.') or 'the dataset'} cannot be sent to workers that are not forked: "
            f"it is a {type(part).__qualname__} ({type(error).__name__}: {error}). Create it on "
            "first use in the worker, or leave it out in __getstate__."
        ) from error


def _pack(job: Any, clean: bool) -> Packed:
    file, collector = io.BytesIO(), HandleCollector()
    buffers: list[bytearray] = []
    pickler = _Pickler(file, buffer_callback=lambda buffer: buffers.append(bytearray(buffer.raw())))
    pickler.clean, pickler.copied, pickler.shared = clean, [], []
    pickler.modules = dict.fromkeys(getattr(job, "modules", ()))
    with collector.spawning(), _main_by_value():
        pickler.dump(job)
        pickler.dump(list(pickler.copied))
    modules = list(pickler.modules)
    packed = SerializedJob(file.getvalue(), buffers, modules, preloading.safe_among(modules))
    return packed, collector.handles, pickler.shared


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """By name what the worker can import, as the stock loaders do, and the rest by value."""

    clean: bool
    modules: dict[str, None]
    copied: list[tuple[int, bool, Any]]
    shared: list[torch.UntypedStorage]

    def __init__(self, file: io.BytesIO, buffer_callback: Any) -> None:
        super().__init__(file, 5, buffer_callback)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return self._reduce_storage(value)
        locks.refuse_if_only_for_forks(value)
        if kind in pickling.REGISTERED and kind is not types.MethodType:
            return reduce_pipe(value) or pickling.REGISTERED[kind](value)
        return super().reducer_override(value)

    def _reduce_definition(self, thing: Any) -> Any:
        in_main = thing.__module__ in _MAIN and pickling.has_importable_name(thing)
        if in_main and not self.clean and import_of_main_defines(thing.__qualname__):
            return NotImplemented
        reduced = super().reducer_override(thing)
        if reduced is NotImplemented:
            self.modules[thing.__module__] = None
        else:
            self.copied.append((id(thing), in_main and "." not in thing.__qualname__, thing))
        return reduced

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.is_shared():
            return torch_tensors.share_with_many(storage, self.shared)
        if not self.clean:
            # As torch does, unless /dev/shm or the descriptors run out.
            with contextlib.suppress(RuntimeError, OSError):
                return torch_tensors.share_with_many(storage, self.shared)
        content = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
        return _storage_from, (pickle.PickleBuffer(content) if storage.nbytes() else b"",)


def _storage_from(content: Any) -> torch.UntypedStorage:
    if not len(content):
        return torch.UntypedStorage(0)
    return torch.from_numpy(np.frombuffer(content, np.uint8)).untyped_storage()


@contextlib.contextmanager
def _main_by_value() -> Iterator[None]:
    # cloudpickle knows `__main__`, but not the name that it has in a spawned trainer.
    main = sys.modules["__main__"]
    renamed = main.__name__ == "__mp_main__"
    if renamed:
        cloudpickle.register_pickle_by_value(main)
    try:
        yield
    finally:
        if renamed:
            with contextlib.suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(main)
