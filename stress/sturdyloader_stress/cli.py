"""The two commands. They import torch only once their arguments are in order."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from sturdyloader.cli import output
from sturdyloader.text.units import seconds_in


def _duration(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 < (seconds := seconds_in(text)) < math.inf:
            return seconds
    raise click.BadParameter(f"{text!r} is not a duration such as 90s, 30m or 12h.")


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    file: dict[str, Any] = {"type": output.FILE, "callback": output.check_folder}
    wait = "How long a silent rank is waited for. [default: 5m]"
    for option in (
        click.option("--wait", default="5m", callback=_duration, metavar="DURATION", help=wait),
        click.option("--html", "html_file", help="Write one page.", **file),
        click.option("--json", "json_file", help="Write the report.", **file),
    ):
        command = option(command)
    return command


@contextlib.contextmanager
def _session(
    command: str, wait: float, json_file: Path | None, html_file: Path | None
) -> Iterator[Any]:
    from sturdyloader_stress.exchange import Place
    from sturdyloader_stress.runner import Session

    try:
        place = Place.here()
    except (ValueError, KeyError) as error:
        raise click.UsageError(f"the launcher's variables make no sense: {error}") from None
    try:
        session = Session(command, place, wait)
        yield session
        raise SystemExit(session.conclude(json_file, html_file))
    except KeyboardInterrupt:
        output.say("sturdyloader: interrupted. Its processes and files are gone.", stderr=True)
        raise SystemExit(130) from None
    except OSError as error:
        raise click.ClickException(f"{error}.") from None


@click.command()
@_reporting
def doctor(**reporting: Any) -> None:
    """Report what decides whether data loading works here, and how to fix it.

    Under srun or torchrun it compares the ranks. The exit status is 1 if a node has a problem.
    """
    with _session("doctor", **reporting):
        pass


@click.command()
@click.option("--quick", is_flag=True, help="Short runs: a few minutes in all.")
@click.option("--compare", is_flag=True, help="Run the stock loaders through the same scenarios.")
@click.option("--list", "listing", is_flag=True, help="List the scenarios.")
@click.option("--only", multiple=True, metavar="NAMES", help="Scenarios to run, with commas.")
@click.option("--seed", type=click.IntRange(0), default=0, help="For the data and the faults.")
@click.option("--soak", callback=_duration, metavar="DURATION", help="Also look for leaks so long.")
@click.option("--dataset", metavar="MODULE:CALLABLE", help="Also read the dataset that it returns.")
@click.option(
    "--path",
    type=click.Path(exists=True, file_okay=False, writable=True, resolve_path=True),
    metavar="FOLDER",
    help="Also test the storage there, with temporary files.",
)
@_reporting
def stress(
    quick: bool,
    compare: bool,
    listing: bool,
    only: tuple[str, ...],
    seed: int,
    soak: float | None,
    dataset: str | None,
    path: str | None,
    **reporting: Any,
) -> None:
    """Put data loading through kills, hangs and shortages, and check every batch.

    Under srun or torchrun it merges the ranks' results. The exit status is 1 if a node fails.
    """
    from sturdyloader_stress.scenarios import SCENARIOS

    if listing:
        for name, scenario in SCENARIOS.items():
            output.say(f"{name:22}{scenario.description}")
        return
    names = [name.strip() for text in only for name in text.split(",")]
    extras = {"soak": soak, "dataset": dataset, "path": path}
    for name in names:
        if name not in SCENARIOS:
            raise click.UsageError(f"there is no scenario {name!r}. See --list.")
        if (needs := SCENARIOS[name].needs) and not extras[needs]:
            raise click.UsageError(f"the scenario {name} needs --{needs}.")
    if dataset:
        _try_to_import(dataset)
    chosen = [
        scenario
        for name, scenario in SCENARIOS.items()
        if (extras[scenario.needs] if scenario.needs else name in names or not names)
    ]
    with _session("stress", **reporting) as session:
        session.stress(chosen, compare=compare, quick=quick, seed=seed, **extras)


def _try_to_import(dataset: str) -> None:
    """In a process of its own, since the module may start threads or a device."""
    from sturdyloader_stress import isolation
    from sturdyloader_stress.scenarios.lasting import find_dataset

    def objection() -> str:
        try:
            return "" if callable(find_dataset(dataset)) else "it is not callable"
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    outcome = isolation.call(objection, 600)
    if outcome.value != "":
        raise click.BadParameter(outcome.value or f"it {outcome.trouble}", param_hint="--dataset")
