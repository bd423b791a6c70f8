"""`sturdyloader`, and its command `report`."""

import json
import time
from pathlib import Path
from typing import Any

import click

from sturdyloader.cli import output
from sturdyloader.cli.run import run
from sturdyloader.cli.scan import scan
from sturdyloader.text.causes import printable
from sturdyloader_stress.cli import doctor, stress


class _Group(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        # On Windows click would expand wildcards and variables, also in the command of `run`.
        return super().main(*args, **{"windows_expand_args": False, **kwargs})


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sturdyloader")
def main() -> None:
    """Data loaders that survive dead workers."""


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--html", "html_file", type=output.FILE, help="Also write one page, with plots.")
@click.option("--json", "json_file", type=output.FILE, help="Also write everything as JSON.")
def report(folder: Path, html_file: Path | None, json_file: Path | None) -> None:
    """Say how a run ended, what it survived and whether it waited for data.

    FOLDER is the run's --log-dir, or for nnU-Net the results folder of a fold or a model. It may
    also be one log file. The run may still be going on.
    """
    from sturdyloader.cli.reporting import display, document, reading

    try:
        result = document.build(folder, time.time())
    except reading.NoLogs as error:
        raise click.UsageError(printable(str(error))) from None
    display.show(result)
    if json_file:
        output.write_file(json_file, json.dumps(result) + "\n")
    if html_file:
        output.write_file(html_file, display.render(result))


main.add_command(run)
main.add_command(report)
main.add_command(scan)
main.add_command(doctor)
main.add_command(stress)
