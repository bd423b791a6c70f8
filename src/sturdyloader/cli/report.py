"""`sturdyloader report`."""

import json
import time
from pathlib import Path

import click

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--html", "html_file", type=_FILE, help="Also write one page, with plots.")
@click.option("--json", "json_file", type=_FILE, help="Also write everything as JSON.")
def report(folder: Path, html_file: Path | None, json_file: Path | None) -> None:
    """Say how a run ended, what it survived and whether it waited for data.

    FOLDER is the run's --log-dir, or for nnU-Net the results folder of a fold or a model. It may
    also be one log file. The run may still be going on.
    """
    from sturdyloader.cli.reporting import document, finding, terminal
    from sturdyloader.text.causes import printable

    try:
        result = document.build(folder, time.time())
    except finding.NoLogs as error:
        raise click.UsageError(printable(str(error))) from None
    terminal.show(result)
    outputs = []
    if json_file:
        outputs.append((json_file, json.dumps(result) + "\n"))
    if html_file:
        from sturdyloader.cli.reporting import page

        outputs.append((html_file, page.render(result)))
    for path, text in outputs:
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            problem = f"cannot write {path} ({error.strerror}). Give a file in another folder."
            raise click.ClickException(printable(problem)) from None
