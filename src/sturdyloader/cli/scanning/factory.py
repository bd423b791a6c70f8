"""A dataset from `module:callable`, or a folder of pictures, as something to scan."""

import importlib.util
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import IterableDataset

from sturdyloader.bad_samples.findings import MALFORMED, Finding, Overview, ScanUsageError, examine
from sturdyloader.bad_samples.skipping import cannot_continue
from sturdyloader.checks import Finite, Labels, SameShape
from sturdyloader.errors import LoaderError
from sturdyloader.objects import batch_fields, walking
from sturdyloader.protocol.sample_files import files_of
from sturdyloader.protocol.samples import MOST_IN_A_ROW, SampleRef

Checks = Sequence[Finite | Labels | SameShape]

_PICTURES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
_PAIRS = (("image", "label"), ("image", "mask"), ("data", "seg"))


def open_dataset(target: str, checks: Checks, pair: tuple[Any, Any] | None) -> "Indexed | Streamed":
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    try:
        factory = pkgutil.resolve_name(_importable(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise ScanUsageError(f"cannot find {target}: {error}.") from None
    except Exception as error:
        raise ScanUsageError(f"importing {target} failed:\n{traceback.format_exc()}") from error
    try:
        dataset = factory() if callable(factory) else factory
    except Exception as error:
        raise ScanUsageError(f"calling {target} failed:\n{traceback.format_exc()}") from error
    has_indices = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if has_indices and not isinstance(dataset, IterableDataset):
        try:
            keys = list(dataset) if isinstance(dataset, Mapping) else range(len(dataset))
        except Exception as error:
            raise ScanUsageError(f"counting {target} failed:\n{traceback.format_exc()}") from error
        return Indexed(dataset, checks, pair, keys)
    if hasattr(dataset, "__iter__"):
        return Streamed(dataset, checks, pair)
    raise ScanUsageError(
        f"{target} returned an object of type {type(dataset).__name__}. A dataset has __len__ "
        "and __getitem__, or __iter__."
    )


def _importable(target: str) -> str:
    """Turn path/file.py:function into module:function."""
    file, _, function = target.rpartition(":")
    if not file.endswith(".py"):
        return target
    if not os.path.isfile(file):
        raise ImportError(f"there is no file {file}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
    name = re.sub(r"\W|^(?=\d)", "_", Path(file).stem)
    name += "_scanned" * (name in sys.modules)
    spec: Any = importlib.util.spec_from_file_location(name, os.path.abspath(file))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return f"{name}:{function}"


@dataclass
class Pictures:
    """Those in a folder and its subfolders."""

    paths: list[str]

    @classmethod
    def under(cls, folder: str) -> "Pictures":
        walk = os.walk(folder, followlinks=True)
        paths = (os.path.join(root, name) for root, _, names in walk for name in names)
        return cls(sorted(path for path in paths if Path(path).suffix.lower() in _PICTURES))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> None:
        with Image.open(self.paths[index]) as picture:
            picture.load()


def _parts(sample: Any, field: batch_fields.Field) -> list[Any]:
    """Return the crops if the sample is a list of them, as MONAI makes, and `field` is a key."""
    step = field[0] if isinstance(field, tuple) else field
    if not (isinstance(step, str) and isinstance(sample, list) and sample):
        return [sample]
    crops = [crop for _, each in walking.members(sample) for crop in _parts(each, field)]
    return crops if all(isinstance(crop, Mapping) for crop in crops) else [sample]


def _first(results: Iterable[list[Finding]]) -> list[Finding]:
    return next(filter(None, results), [])


@dataclass
class _Examiner:
    dataset: Any
    checks: Checks
    pair: tuple[Any, Any] | None

    @property
    def overview(self) -> Overview:
        has_labels = isinstance(self.dataset, Pictures) or any(
            isinstance(check, Labels) for check in self.checks
        )
        return Overview(
            notes=[] if has_labels else ["Labels were not checked. Name them with --labels."]
        )

    def file(self, index: int) -> str | None:
        return None

    def _examine(self, sample: Any) -> list[Finding]:
        try:
            findings = []
            for check in self.checks:
                findings += _first(examine(part, [check]) for part in _parts(sample, check.field))
            parts = _parts(sample, (self.pair or _PAIRS[0])[0])
            return findings + _first(map(self._compare_shapes, parts))
        except LoaderError as error:
            return [Finding(MALFORMED, str(error).rstrip("."))]
        except Exception as error:  # a TorchIO image may read its file only now
            return [Finding.unreadable(error)]

    def _compare_shapes(self, sample: Any) -> list[Finding]:
        usual = (p for p in _PAIRS if isinstance(sample, Mapping) and all(n in sample for n in p))
        if (pair := self.pair or next(usual, None)) is None:
            return []
        image, label = (
            batch_fields.shape(batch_fields.leaves(batch_fields.select(sample, f), f)) for f in pair
        )
        dims = max(len(image) - 1, 2)
        is_boxes = len(label) == 2 and label[1] <= 6 < min(image[1:], default=0)
        if self.pair is None and (is_boxes or not dims <= len(label) <= len(image)):
            return []  # not a segmentation
        if len(image) == len(label) == 3 and min(image[0], label[0], image[2]) > 4:
            dims = 3  # a volume without an axis for channels
        if len(image) > 2 and image[:dims] == label[:dims] and image[-1] <= 4:
            return []  # channels last
        return examine(sample, [SameShape(pair[0], pair[1], dims)])


@dataclass
class Indexed(_Examiner):
    """A dataset whose samples are lists of findings."""

    keys: Sequence[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def name(self, index: int) -> Any:
        return self.keys[index]

    def file(self, index: int) -> str | None:
        return files_of(self.dataset, SampleRef.of_sample(self.keys[index]).sample)

    def __getitem__(self, index: int) -> list[Finding]:
        try:
            sample = self.dataset[self.keys[index]]
        except Exception as error:
            findings = [Finding.unreadable(error)]
        else:
            findings = self._examine(sample)
        return [replace(finding, file=self.file(index)) for finding in findings]


class Streamed(_Examiner, IterableDataset[list[Finding] | None]):
    """The same for a stream. A last item of None says that its end could not be reached."""

    def name(self, index: int) -> int:
        return index

    def __iter__(self) -> Iterator[list[Finding] | None]:
        iterator, failures = iter(self.dataset), 0
        while True:
            try:
                sample = next(iterator)
            except StopIteration:
                return
            except Exception as error:
                yield [Finding.unreadable(error)]
                failures += 1
                if failures == MOST_IN_A_ROW or cannot_continue(iterator, error):
                    yield None
                    return
            else:
                failures = 0
                yield self._examine(sample)
