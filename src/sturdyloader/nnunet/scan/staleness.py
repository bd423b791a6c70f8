"""Whether raw files or plans have changed since a folder was preprocessed."""

import contextlib
import filecmp
from collections.abc import Iterable, Mapping
from pathlib import Path

from sturdyloader.bad_samples.findings import Overview, listed
from sturdyloader.nnunet import progress
from sturdyloader.nnunet.dataset_files import GROUND_TRUTH, Configuration
from sturdyloader.nnunet.scan.cases import STALE, Case
from sturdyloader.nnunet.scan.inventory import PREPROCESS
from sturdyloader.nnunet.scan.raw_cases import RawCase


def check_plans(configuration: Configuration, overview: Overview) -> None:
    """This needs the record that a preprocessing under `run` leaves."""
    then, now = progress.record_in(configuration.folder), progress.settings_of(configuration)
    if changed := [
        name for name, value in then.get("settings", {}).items() if value != now.get(name)
    ]:
        message = f"{configuration.name} was preprocessed with another {listed(changed)}"
        overview.add(STALE, configuration.file, f"{message}. {PREPROCESS}")


def check_raw_files(
    folder: Path, cases: Iterable[Case], raw: Mapping[str, RawCase], overview: Overview
) -> None:
    """A copy changes a file's time too, so a time alone is only noted."""
    record, changed, newer = progress.record_in(folder).get("raw", {}), [], []
    for case in cases:
        if (source := raw.get(case.name)) is None or source.label is None:
            continue
        now = [progress.size_and_time(str(file)) for file in (*source.images, source.label)]
        made = progress.size_and_time(str(case.files.path(".pkl")))
        if made is None or None in now:
            continue
        sizes, times = zip(*filter(None, now), strict=True)
        then = [each and each[0] for each in record.get(case.name, now)]
        truth = folder.parent / GROUND_TRUTH / f"{case.name}{case.described.file_ending}"
        if then != list(sizes) or (times[-1] > made[1] and _differ(source.label, truth)):
            changed.append(case.name)
        elif max(times) > made[1]:
            newer.append(case.name)
    if changed:
        message = f"the raw files of {listed(changed)} have changed since. {PREPROCESS}"
        overview.add(STALE, folder, message, changed)
    if newer:
        overview.note(f"These raw cases are newer than those in {folder.name}: {listed(newer)}.")


def _differ(first: Path, second: Path) -> bool:
    with contextlib.suppress(OSError):
        return not filecmp.cmp(first, second, shallow=False)
    return False
