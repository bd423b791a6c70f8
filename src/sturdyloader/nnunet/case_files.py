"""The files that one case is loaded from, and which of them is at fault."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sturdyloader.protocol.samples import SampleRef


class CaseFiles(NamedTuple):
    key: str
    folder: Path
    names: list[str]  # with the image's first
    previous_stage: Path | None

    @property
    def ref(self) -> SampleRef:
        arrays = [name for name in self.names if not name.endswith(".pkl")]
        shown = [str(self.folder / arrays[0]), *arrays[1:]] if arrays else [f"in {self.folder}"]
        return self.ref_to(", ".join([*shown, *map(str, filter(None, [self.previous_stage]))]))

    def ref_to(self, file: Path | str) -> SampleRef:
        return SampleRef(f"case {self.key!r} ({file})", self.key)

    def stored(self) -> tuple[Any, Any, Any] | None:
        """Return the image, label and previous stage, or None if they are not in nnU-Net's form."""
        previous = self.previous_stage and _open(self.previous_stage, "seg")
        for ending in ".b2nd", ".npy":
            paths = [self.folder / (self.key + part + ending) for part in ("", "_seg")]
            if all(path.name in self.names for path in paths):
                return _open(paths[0], "data"), _open(paths[1], "seg"), previous
        if f"{self.key}.npz" not in self.names:
            return None
        image, label = (_open(self.folder / f"{self.key}.npz", name) for name in ("data", "seg"))
        if image is None:
            return None
        if label is None:  # v1 keeps it as the last channel
            image, label = image[:-1], image[-1:]
        return image, label, previous

    def first_unreadable(self) -> Path | None:
        """A library's own error often names no file."""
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


def _open(path: Path, name: str) -> Any:
    """`name` is that of the array in an archive."""
    if path.suffix == ".b2nd":
        import blosc2

        return blosc2.open(str(path), mode="r", dparams={"nthreads": 1})
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r")
    with np.load(path) as archive:
        return archive.get(name)


def _read_through(path: Path) -> None:
    if path.suffix == ".b2nd":
        import blosc2

        chunks = blosc2.open(str(path), mode="r", dparams={"nthreads": 1}).schunk
        for number in range(chunks.nchunks):
            chunks.decompress_chunk(number)
    elif path.suffix == ".pkl":
        pickle.loads(path.read_bytes())
    elif path.suffix == ".npy":
        np.load(path, mmap_mode="r")
    else:
        with np.load(path) as archive:
            for name in archive:
                archive[name]
