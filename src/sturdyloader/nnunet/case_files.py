"""The files of a preprocessed case. The loader and `scan` both find and read them here."""

import os
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sturdyloader.protocol.samples import SampleRef

_ENDINGS = (".b2nd", ".npy", ".npz", ".pkl")


class CaseFiles(NamedTuple):
    key: str
    folder: Path
    names: list[str]  # with the image's first
    previous_stage: Path | None = None

    @property
    def is_blosc(self) -> bool:
        return self.names[0].endswith(".b2nd")

    def path(self, ending: str) -> Path:
        return self.folder / (self.key + ending)

    def has(self, ending: str) -> bool:
        return self.key + ending in self.names

    @property
    def ref(self) -> SampleRef:
        arrays = [name for name in self.names if not name.endswith(".pkl")]
        shown = [str(self.folder / arrays[0]), *arrays[1:]] if arrays else [f"in {self.folder}"]
        return self.ref_to(", ".join([*shown, *map(str, filter(None, [self.previous_stage]))]))

    def ref_to(self, file: Path | str) -> SampleRef:
        return SampleRef(f"case {self.key!r} ({file})", self.key)

    def stored(self) -> tuple[Any, Any, Any] | None:
        """Return the image, label and previous stage, or None if they are not in nnU-Net's form."""
        previous = self.previous_stage and _open_if_there(self.previous_stage, "seg")
        for ending in ".b2nd", ".npy":
            if self.has(ending) and self.has(f"_seg{ending}"):
                image = open_array(self.path(ending), "data")
                return image, open_array(self.path(f"_seg{ending}"), "seg"), previous
        if not self.has(".npz"):
            return None
        image, label = (_open_if_there(self.path(".npz"), member) for member in ("data", "seg"))
        if image is None:
            return None
        if label is None:
            image, label = split_version_one(image)
        return image, label, previous

    def first_unreadable(self) -> Path | None:
        """Read each file, because a library's own error often does not name the file."""
        for path in filter(
            None, [*(self.folder / name for name in self.names), self.previous_stage]
        ):
            try:
                _read_through(path)
            except ImportError:
                continue
            except Exception:
                return path
        return None


def cases_in(folder: Path) -> dict[str, CaseFiles]:
    names = [name for name in os.listdir(folder) if name.endswith(_ENDINGS) and name[0] != "."]
    # A case may itself be called something_seg.
    certain = {name[:-4] for name in names if name.endswith((".npz", ".pkl"))}
    cases = defaultdict(list)
    for name in sorted(names, key=lambda name: (_ENDINGS.index(Path(name).suffix), name)):
        stem = Path(name).stem
        cases[stem if stem in certain else stem.removesuffix("_seg")].append(name)
    return {key: CaseFiles(key, folder, cases[key]) for key in sorted(cases)}


def open_array(path: Path, member: str) -> Any:
    """Read as little as the format allows. `member` is the array's name if the file is an npz."""
    if path.suffix == ".b2nd":
        import blosc2

        return blosc2.open(str(path), mode="r", dparams={"nthreads": 1})
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r")
    with np.load(path) as archive:
        return archive[member]


def read_array(path: Path, member: str) -> Any:
    # A mapped file gives a vaguer error if it is cut short, and a signal if the storage fails.
    return np.load(path) if path.suffix == ".npy" else open_array(path, member)[...]


def read_properties(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def split_version_one(array: Any) -> tuple[Any, Any]:
    """Return the image and the label, which nnU-Net 1 keeps as the last channel."""
    return array[:-1], array[-1:]


def _open_if_there(path: Path, member: str) -> Any:
    try:
        return open_array(path, member)
    except KeyError:
        return None


def _read_through(path: Path) -> None:
    """Raise if the file is damaged. A b2nd file is read in chunks, to save memory."""
    if path.suffix == ".pkl":
        read_properties(path)
    elif path.suffix == ".npz":
        with np.load(path) as archive:
            for member in archive:
                archive[member]
    elif path.suffix == ".npy":
        open_array(path, "data")
    else:
        chunks = open_array(path, "data").schunk
        for number in range(chunks.nchunks):
            chunks.decompress_chunk(number)
