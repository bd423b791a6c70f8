"""`sturdyloader`."""

from typing import Any

import click

from sturdyloader.cli.report import report
from sturdyloader.cli.run import run
from sturdyloader.cli.scan import scan
from sturdyloader_stress.cli import doctor, stress


class _Group(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        # On Windows click would expand wildcards and variables, also in the command of `run`.
        return super().main(*args, **{"windows_expand_args": False, **kwargs})


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sturdyloader")
def main() -> None:
    """Data loaders that survive dead workers."""


main.add_command(run)
main.add_command(report)
main.add_command(scan)
main.add_command(doctor)
main.add_command(stress)
