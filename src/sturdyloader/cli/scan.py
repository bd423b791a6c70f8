"""`sturdyloader scan`."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sturdyloader.cli import output
from sturdyloader.platform.scheduling import usable_cpus
from sturdyloader.policy import SETTINGS
from sturdyloader.text.causes import printable
from sturdyloader.text.units import counted

if TYPE_CHECKING:
    from sturdyloader.bad_samples.findings import Finding
    from sturdyloader.cli.scanning.sweep import Target

REPORT_VERSION = 1

_POSITIVE = click.FloatRange(0, float("inf"), min_open=True, max_open=True)


def _time(text: str) -> float:
    try:
        return float(SETTINGS["restart_window"].parse(text, "it"))  # a time that may not be None
    except ValueError as error:  # older releases of click would drop its text
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument("target")
@click.option(
    "--json",
    "report",
    type=output.FILE,
    callback=output.check_folder,
    help="Also write the result to this file.",
)
@click.option("--workers", type=click.IntRange(1), help="Processes that read. [default: up to 8]")
@click.option(
    "--timeout",
    type=_time,
    default=120,
    metavar="TIME",
    help="After this a sample counts as hanging. [default: 120]",
)
@click.option("--bound", type=_POSITIVE, metavar="NUMBER", help="The largest valid magnitude.")
@click.option(
    "--labels",
    nargs=2,
    multiple=True,
    metavar="FIELD VALUES",
    help="For module:callable: the labels that a field may hold, as in `--labels label 0-4,255`.",
)
@click.option(
    "--same-shape",
    nargs=2,
    metavar="FIELD FIELD",
    help="For module:callable: the image and its segmentation. [default: image label]",
)
@click.option(
    "--configuration",
    multiple=True,
    metavar="NAME",
    help="For nnU-Net: check only this one, such as 3d_fullres. [default: all that are prepared]",
)
@click.option(
    "--model",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="For nnU-Net: TARGET is a folder of images, to be predicted with this trained model.",
)
def scan(
    target: str,
    report: Path | None,
    workers: int | None,
    timeout: float,
    bound: float | None,
    labels: tuple[tuple[str, str], ...],
    same_shape: tuple[str, str] | None,
    configuration: tuple[str, ...] = (),
    model: Path | None = None,
) -> None:
    """Read every sample of TARGET and list all bad ones.

    TARGET is an nnU-Net data set, raw or preprocessed (its id, name or folder), a folder of images,
    or a function that returns any dataset, as module:function or file.py:function. For nnU-Net,
    the other files that it needs are checked too. The exit status is 1 if something was found.
    """
    allowed = [(_field(field), _numbers(values)) for field, values in labels]
    pair = (_field(same_shape[0]), _field(same_shape[1])) if same_shape else None
    from sturdyloader.bad_samples.findings import ScanUsageError

    try:
        opened = _open(target, bound, allowed, pair, configuration, model)
        overview = opened.overview
        for finding in overview.findings:
            for line in _lines_of(finding, Path(finding.file or target).name):
                output.say(line)
        result = _read_all(opened, workers or min(usable_cpus(), 8), timeout)
    except (ScanUsageError, OSError, ValueError) as error:
        raise click.UsageError("\n".join(map(printable, str(error).split("\n")))) from None
    samples, bad, findings, complete = result
    output.say(f"{bad:,} of {counted(samples, 'sample')} {'is' if bad == 1 else 'are'} bad.")
    if overview.findings:
        problems = counted(len(overview.findings), "problem")
        purpose = getattr(opened, "purpose", "training")
        output.say(f"The folder is not ready for {purpose}. It has {problems}, listed first above.")
    for note in overview.notes + ([] if complete else ["The rest of the stream cannot be read."]):
        output.say(note)
    good = not findings and not overview.findings
    if report is not None:
        document = {
            "format": "sturdyloader scan",
            "version": REPORT_VERSION,
            "target": target,
            "samples": samples,
            "complete": complete,
            "findings": [finding.as_json() for finding in findings],
            "folder_findings": [finding.as_json() for finding in overview.findings],
            "notes": overview.notes,
            "good": good,
        }
        output.write_file(report, json.dumps(document, indent=2, default=str) + "\n")
    raise SystemExit(0 if good else 1)


def _open(
    target: str,
    bound: float | None,
    labels: list[tuple[Any, list[int]]],
    pair: Any,
    configurations: tuple[str, ...],
    model: Path | None,
) -> Target:
    from sturdyloader.checks import Finite, Labels
    from sturdyloader.cli.scanning import factory
    from sturdyloader.nnunet.scan.target import Cases, is_nnunets

    if ":" in target and not os.path.exists(target):
        if configurations or model:
            option = "--configuration" if configurations else "--model"
            raise ValueError(f"{option} is for nnU-Net, not for module:callable.")
        sys.dont_write_bytecode = True
        checks = [Labels(field, allowed) for field, allowed in labels]
        return factory.open_dataset(target, [Finite(None, bound), *checks], pair)
    if labels or pair:
        raise ValueError("--labels and --same-shape are for module:callable. nnU-Net's are known.")
    is_other = os.path.isdir(target) and not (configurations or model or is_nnunets(Path(target)))
    if is_other and (pictures := factory.Pictures.under(target)):
        return factory.Indexed(pictures, [], None, range(len(pictures)))
    return Cases(target, bound, configurations, model)


def _read_all(target: Target, workers: int, timeout: float) -> tuple[int, int, list[Finding], bool]:
    """Return how many samples were read and were bad, the findings, and whether that was all."""
    from sturdyloader.cli.scanning.sweep import sweep

    samples = bad = 0
    findings: list[Finding] = []
    with output.ProgressBar("Scanning", len(target) if isinstance(target, Sized) else None) as bar:
        for found in sweep(target, workers, timeout):
            if found is None:
                return samples, bad, findings, False
            samples, bad = samples + 1, bad + bool(found)
            findings += found
            for finding in found:
                is_case = finding.file and isinstance(finding.sample, str)
                name = finding.sample if is_case else f"sample {finding.sample!r}"
                bar.say(*_lines_of(finding, name))
            bar.advance()
    return samples, bad, findings, True


def _lines_of(finding: Finding, name: str) -> list[str]:
    details = [*filter(None, [finding.file]), *finding.stack.splitlines()]
    return [f"{name}: {finding.kind}: {finding.message}.", *(f"  {line}" for line in details)]


def _field(text: str) -> Any:
    steps = tuple(int(step) if step.isdecimal() else step for step in text.split("."))
    return steps if len(steps) > 1 else steps[0]


def _numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(-?\d{1,7})(?:-(-?\d{1,7}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span:
            raise click.BadParameter(f"{text!r} is not a list like 0-4,255.", param_hint="--labels")
        numbers += span
    return numbers
