"""nnU-Net's files get their names only once they are whole.

While one of its functions that write is running, the libraries in that module are stand-ins.
"""

import contextlib
import functools
import importlib
import os
import zipfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from sturdyloader.nnunet.substitution import Library, substituted
from sturdyloader.platform.whole_files import written_aside

Function = Callable[..., Any]

_WRITERS: dict[str, dict[str, int | str]] = {  # with the argument that is the path
    "numpy": {"save": 0, "savez_compressed": 0},
    "blosc2": {"asarray": "urlpath"},
    "torch": {"save": 1},
    "shutil": {"copy": 1},
    "SimpleITK": {"WriteImage": 1},
    "nibabel": {"save": 1},
    "skimage.io": {"imsave": 0},
    "tifffile": {"imwrite": 0},
}


def whole_files(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that writes with any of the `_WRITERS`."""
    module = importlib.import_module(stock.__module__)
    with contextlib.ExitStack() as stack:
        for name, value in vars(module).copy().items():
            if type(value) is ModuleType and value.__name__ in _WRITERS:
                stack.enter_context(substituted(module, name, _stand_in(value)))
        return stock(*args, **kwargs)


def _stand_in(library: ModuleType) -> Library:
    writers = {}
    for name, place in _WRITERS[library.__name__].items():
        write = savez_compressed if name == "savez_compressed" else getattr(library, name)
        writers[name] = functools.partial(_write, write, place)
    return Library(library, **writers)


def _write(write: Function, place: int | str, /, *args: Any, **kwargs: Any) -> Any:
    arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    if not isinstance(path := arguments.get(place), str | os.PathLike):
        return write(*args, **kwargs)
    with written_aside(os.fsdecode(path)) as draft:
        arguments[place] = draft
        positional = [arguments.pop(each) for each in range(len(args))]
        result = write(*positional, **arguments)
    if place == "urlpath":  # the array that it returns reads from its file
        return importlib.import_module("blosc2").open(os.fspath(path), mode="a")
    return path if isinstance(result, str) and result == draft else result


def save_object(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """batchgenerators' `save_json` and `write_pickle`."""
    if stock.__name__ == "write_pickle" and [*args[2:], kwargs.get("mode", "wb")][0] != "wb":
        return stock(*args, **kwargs)
    return _write(stock, 1 if len(args) > 1 else "file", *args, **kwargs)


def whole_ground_truth(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """It copies only labels that are newer than their copies, so half a copy would stay."""
    try:
        copying = importlib.import_module("distutils.file_util")
    except ImportError:
        return stock(*args, **kwargs)
    copy = copying.copy_file

    def copy_file(source: str, target: str, /, *args: Any, **kwargs: Any) -> Any:
        if os.path.exists(target) and os.path.getmtime(target) >= os.path.getmtime(source):
            return copy(source, target, *args, **kwargs)
        return _write(copy, 1, source, target, *args, **kwargs)

    with substituted(copying, "copy_file", copy_file):
        return stock(*args, **kwargs)


def savez_compressed(file: Any, *args: Any, **arrays: Any) -> None:
    """NumPy's function and format, with ISA-L's deflate. zlib takes minutes for probabilities."""
    try:
        from isal import isal_zlib
    except ImportError:  # it comes with the `nnunet` extra
        return np.savez_compressed(file, *args, **arrays)
    if args or not (isinstance(file, str) and file.endswith(".npz")) or "allow_pickle" in arrays:
        return np.savez_compressed(file, *args, **arrays)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # zipfile has no public way to choose the library.
                vars(member)["_compressor"] = isal_zlib.compressobj(wbits=-15)
                np.lib.format.write_array(member, np.asanyarray(array))
    return None
