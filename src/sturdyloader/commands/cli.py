"""`sturdyloader`."""

import click

from sturdyloader.commands.run import run
from sturdyloader.commands.scan import scan
from sturdyloader_stress.cli import doctor, stress


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sturdyloader")
def main() -> None:
    """Data loaders that survive dead workers."""


main.add_command(run)
main.add_command(scan)
main.add_command(doctor)
main.add_command(stress)
