"""What only the installed nnU-Net can answer. Everything else in a scan works without it."""

import contextlib
import functools
import importlib.util
import io
import pkgutil
from pathlib import Path
from typing import Any


def has_nnunet() -> bool:
    return importlib.util.find_spec("nnunetv2") is not None


@functools.cache
def lacks_resampling(name: str) -> bool:
    return has_nnunet() and not _find(
        "preprocessing.resampling.utils", "recursive_find_resampling_fn_by_name", name
    )


@functools.cache
def reader(name: str | None, file_ending: str) -> Any:
    """Return the class that reads segmentations, by its name or else by their ending, or None."""
    registry = "imageio.reader_writer_registry"
    if name is None:
        return _find(registry, "determine_reader_writer_from_file_ending", file_ending)
    return _find(registry, "recursive_find_reader_writer_by_name", name)


def read_raw(reader: Any, path: Path, *, is_label: bool) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return reader().read_seg(str(path)) if is_label else reader().read_images([str(path)])


def _find(module: str, function: str, name: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(RuntimeError):
        return pkgutil.resolve_name(f"nnunetv2.{module}:{function}")(name)
    return None
