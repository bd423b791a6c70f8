"""Drawing a batch from nnU-Net's data loader, while following which case it is reading."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sturdyloader.bad_samples import checking, culprits
from sturdyloader.bad_samples.checking import Check
from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.nnunet import source as sources
from sturdyloader.nnunet.augmentation.acceleration import Acceleration
from sturdyloader.nnunet.augmentation.crops import Crop
from sturdyloader.nnunet.availability import Availability
from sturdyloader.nnunet.source import CaseCatalog, Verdicts
from sturdyloader.nnunet.substitution import Entries, Hooked, can_hook, substituted
from sturdyloader.protocol.samples import SampleRef, Skip
from sturdyloader.protocol.status_page import Phase, StatusPage
from sturdyloader.randomness import rng
from sturdyloader.text import causes
from sturdyloader.transport.arena import Arena


class _Unexplained(Exception):
    """A transformed image is not finite, and its file is not the cause."""


@dataclass(eq=False)
class CaseReader:
    """A position on the status page is a place in `catalog.cases`.

    `transform` finishes a batch, and `checks` are the user's own, for the finished batch.
    """

    source: Any
    catalog: CaseCatalog
    transform: Callable[[Any], Any]
    checks: Sequence[Check]
    page: StatusPage
    errors: ErrorHandler
    acceleration: Acceleration | None = None

    def __post_init__(self) -> None:
        self._positions = {case.sample: place for place, case in enumerate(self.catalog.cases)}
        self._cases = Availability(len(self.catalog.cases), self.errors)
        self._read: list[int] = []  # for the present batch
        self._crops = 0  # of those that have entered the source's own transforms
        self._verdicts = Verdicts(self.catalog)
        self._is_tracing = False

    def next_batch(self, arena: Arena) -> Any:
        """The batch may be built in `arena`."""
        errors, cases = self.errors, self.catalog.cases
        for poison, reason in errors.excluded.items():
            if self._cases.ban(poison):
                errors.skips.append(Skip(cases[poison], reason))
        errors.failures_in_a_row = 0
        while True:
            try:
                batch = self._draw(self._cases.available(), arena)
                break
            except StopIteration:
                raise
            except Exception as error:
                if not (self._go_on_after(error) and errors.may_draw_again()):
                    raise
        errors.skips += [Skip(cases[back], None) for back in self._cases.on_success(self._read)]
        return batch

    def case_alone(self, position: int) -> Any:
        return self._draw({position}, Arena())

    def _go_on_after(self, error: Exception) -> bool:
        errors, position = self.errors, self.page.read().position
        if position is None:
            return bool(self._read) and errors.try_skip(error, self._ref())
        ref, is_unreadable = self._ref(error), False
        if not isinstance(error, BadBatch):
            is_unreadable = ref != self._ref() or isinstance(causes.root(error), OSError)
        if is_unreadable and errors.carries_on:
            if self._cases.wait_out(position, error, self._can_read):
                return True
            self.page.enter(Phase.LOAD, position)
        if self._cases.is_last(position) or not errors.try_skip(error, ref):
            return False
        self._cases.on_failure(position, is_unreadable=is_unreadable)
        return True

    def _can_read(self, position: int) -> bool:
        self.page.enter(Phase.LOAD, position)
        files = self.catalog.files[position]
        if sources.is_v1(self.source):
            return files.first_unreadable() is None
        try:
            self.source._data.load_case(files.key)
        except Exception:
            return False
        return True

    def _draw(self, available: set[int] | None, arena: Arena) -> Any:
        draws = rng.get_global_state() if self.catalog.checks else None
        try:
            return self._draw_once(available, arena)
        except _Unexplained as unexplained:
            fault, position = unexplained.args
        # Checking after each transform would slow every batch, so this one is drawn again.
        assert draws is not None
        rng.set_global_state(draws)
        with substituted(self, "_is_tracing", True):
            self._draw_once(available, arena)
        self.page.enter(Phase.LOAD, position)
        raise self._made_by("its loading or augmentation", fault)

    def _made_by(self, step: str, fault: BadBatch) -> BadBatch:
        fault.problem = f"after {step}, {fault.problem}"
        return checking.attach_sample(fault, self._ref(), _TRANSFORM_ADVICE)

    def _draw_once(self, available: set[int] | None, arena: Arena) -> Any:
        self._read, self._crops = [], 0
        arena.reset()
        self.page.set_suspects(())
        self.page.enter(Phase.LOAD)
        with contextlib.ExitStack() as stack:
            for owner, name, value in self._substitutions(available, arena):
                stack.enter_context(substituted(owner, name, value))
            batch = next(self.source)
        self.page.set_suspects(self._read)
        if self.catalog.checks and not self._crops:  # before 2.5, the augmenter transforms
            self._check_rows(batch)
        self.page.enter(Phase.LOAD)
        batch = self.transform(batch)
        if self.catalog.checks and not self._crops:
            self._check_transformed_rows(batch)
        self._run_own_checks(batch)
        return batch

    def _substitutions(
        self, available: set[int] | None, arena: Arena
    ) -> Iterator[tuple[Any, str, Any]]:
        source = self.source
        if self.acceleration is not None and not self._is_tracing:
            yield from self.acceleration.substitutions(source, arena)
        if sources.is_v1(source):
            yield source, "_data", Entries(source._data, self._enter_case)
        else:
            yield source._data, "load_case", Hooked(source._data.load_case, self._load_case)
        if can_hook(getattr(source, "transforms", None)):
            yield source, "transforms", Hooked(source.transforms, self._transform_crop)
        if available is None or len(available) == len(self.catalog.cases):
            return
        name = sources.keys_attribute(source)
        keys = getattr(source, name)
        kept = [n for n, key in enumerate(keys) if self._positions.get(str(key)) in available]
        if not kept:
            raise self._none_left()
        yield source, name, [keys[n] for n in kept]
        if (odds := getattr(source, "sampling_probabilities", None)) is not None:
            odds = np.asarray(odds, float)[kept]
            yield source, "sampling_probabilities", odds / odds.sum() if odds.any() else None

    def _none_left(self) -> BaseException:
        for reason in self.errors.excluded.values():
            return reason.rebuild()
        return LoaderError("every case of this loader is bad. `sturdyloader scan` lists why.")

    def _enter_case(self, key: Any, *, counts: bool = True) -> None:
        position = self._positions.get(str(key))
        self.page.enter(Phase.LOAD, -1 if position is None else position)
        if position is not None and counts:
            self._read.append(position)

    def _load_case(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._enter_case(next(iter([*args, *kwargs.values()]), None))
        case = load(*args, **kwargs)
        if self.catalog.checks and isinstance(case, tuple):
            try:
                sources.check_shapes(self.catalog.channels, *case[:3])
            except BadBatch as error:
                self._stop_if_certain([error])
        return case

    def _transform_crop(self, transforms: Callable[..., Any], /, *args: Any, **crop: Any) -> Any:
        """Labels are checked before the transforms, and the image after, when it is smaller."""
        if not (self._read and "image" in crop):
            return transforms(*args, **crop)
        # 2.5 and 2.6 read all cases first, and later releases one at a time.
        self.page.enter(Phase.LOAD, position := self._read[min(self._crops, len(self._read) - 1)])
        self._crops += 1
        find, faults = self._verdicts.faults_in, []
        image, labels = crop["image"], crop.get("segmentation")
        if self._is_tracing:
            return self._trace(transforms, args, crop)
        if isinstance(labels, Crop):
            crop["segmentation"] = dataclasses.replace(
                labels, check=lambda box: faults.extend(find(None, box))
            )
        else:
            faults += find(None, labels)
        try:
            sample = transforms(*args, **crop)
        except Exception:
            self._stop_if_certain(self._faults_of_file(image, position) + faults)
            raise
        result = sample.get("image") if isinstance(sample, dict) else None
        for fault in (
            find(result, None) if result is not None else self._faults_of_file(image, position)
        ):
            self._stop_if_certain(self._faults_of_file(image, position))
            if self._verdicts.is_certain(fault, None):
                raise _Unexplained(fault, position)
        self._stop_if_certain(self._verdicts.left_in(sample, faults))
        return sample

    def _faults_of_file(self, image: Any, position: int) -> list[BadBatch]:
        if not (self.catalog.checks and self._verdicts.has_bad_files(position)):
            return []
        with contextlib.suppress(Exception):  # the file cannot be read
            return self._verdicts.faults_in(
                image.tensor() if isinstance(image, Crop) else image, None
            )
        return []

    def _trace(self, transforms: Any, args: Any, sample: Any) -> Any:
        """Blame the step after which values stay NaN or infinite."""
        is_list = type(transforms).__name__ == "ComposeTransforms" and not args
        blamed, fault = None, self._verdicts.non_finite_in(sample)
        for step in transforms.transforms if is_list else [transforms]:
            sample, before = step(*args, **sample), fault
            fault = self._verdicts.non_finite_in(sample)
            blamed = blamed if before else step
        if fault is None:
            return sample
        if blamed is None:
            raise checking.attach_sample(fault, self._ref(), _ADVICE)
        blamed = getattr(blamed, "transform", blamed)  # within a `RandomTransform`
        name = getattr(blamed, "__name__", type(blamed).__name__)
        raise self._made_by(f"the transform {name}", fault)

    def _check_transformed_rows(self, batch: Any) -> None:
        keys = culprits.keys_of(batch)
        for row, key in enumerate(keys if keys and len(keys) == len(batch.get("data", ())) else ()):
            if fault := self._verdicts.non_finite_in({"image": batch["data"][row]}):
                self._enter_case(key, counts=False)
                raise self._made_by("its augmentation", fault)

    def _check_rows(self, batch: Any) -> None:
        keys = culprits.keys_of(batch)
        if keys and len(keys) == len(batch.get("data", ())):
            segmentations = batch.get("seg", batch.get("target"))
            for row, key in enumerate(keys):
                self._enter_case(key, counts=False)
                has_rows = hasattr(segmentations, "shape")
                labels = segmentations[row] if has_rows else None
                self._stop_if_certain(self._verdicts.faults_in(batch["data"][row], labels))

    def _stop_if_certain(self, faults: list[BadBatch]) -> None:
        for fault in faults:
            if self._verdicts.is_certain(fault, self.page.read().position):
                raise checking.attach_sample(fault, self._ref(fault), _ADVICE)

    def _run_own_checks(self, batch: Any) -> None:
        def name(row: int | None) -> SampleRef:
            if row is not None:
                self._enter_case(culprits.keys_of(batch)[row], counts=False)
            return self._ref()

        culprits.check_rows(batch, self.checks, name, needs_keys=True)

    def _ref(self, error: Exception | None = None) -> SampleRef:
        position = self.page.read().position
        if position is not None and error is not None:
            return self.catalog.blame(position, error)
        places = self.page.suspects() if position is None else [position]
        cases = [self.catalog.cases[place] for place in places]
        return SampleRef.of_several(cases) if cases else SampleRef("a batch")


_ADVICE = (
    "`sturdyloader scan DATASET` lists all bad cases. If this one is valid, use "
    "Policy(nnunet_checks=False) or `run --no-nnunet-checks`. "
)
_TRANSFORM_ADVICE = (
    "Correct that step. To let such values through, use Policy(nnunet_checks=False) or "
    "`run --no-nnunet-checks`. "
)
