"""How every command writes: lines, tables, a progress bar, pages and files.

Names of samples and hosts, and the messages of errors, are other people's text. Everything here
shows it as text, never as markup or as a command to the terminal.

A mood is "good", "warning", "bad" or "plain", and gives a colour in a terminal and on a page.
rich and Jinja are imported on first use, so that `--help` and `run` start quickly.
"""

from __future__ import annotations

import os
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from sturdyloader.text.causes import printable

if TYPE_CHECKING:
    import rich.console
    import rich.text

FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

_COLOURS = {"good": "green", "warning": "yellow", "bad": "red"}
_REDRAW_SECONDS = 0.1


class Styled(NamedTuple):
    text: str
    mood: str = "plain"
    bold: bool = False


Piece = str | Styled


def is_terminal() -> bool:
    return _console().is_terminal


def say(*pieces: Piece, stderr: bool = False) -> None:
    """Print one line. It is never broken, so that it can be searched for in a log."""
    console = _console(stderr)
    console.print(_line(console, pieces), soft_wrap=True)


def paragraph(lead: Styled, text: str, indent: str) -> None:
    """Print `lead` and then `text`. In a terminal it wraps, with `indent` before later lines."""
    console, first, rest = _console(), text, list[str]()
    if console.is_terminal and text:
        first, *rest = textwrap.wrap(
            printable(text),
            console.width,
            initial_indent=" " * len(lead.text),
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        ) or [""]
        first = first.lstrip()
    say(lead, first)
    for line in rest:
        say(line)


def table(headings: Sequence[str], rows: Sequence[Sequence[Sequence[Piece]]]) -> None:
    """Print rows of cells, each of which is a list of pieces."""
    from rich import box
    from rich.table import Table

    console, drawn = _console(), Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        drawn.add_column(_line(console, [heading]), overflow="fold")
    for row in rows:
        drawn.add_row(*(_line(console, cell) for cell in row))
    console.print(drawn)


def _console(stderr: bool = False) -> rich.console.Console:
    from rich.console import Console

    return Console(stderr=stderr)


def _line(console: rich.console.Console, pieces: Sequence[Piece]) -> rich.text.Text:
    from rich.text import Text

    line, encoding = Text(), console.encoding
    for piece in pieces:
        text, mood, bold = Styled(piece) if isinstance(piece, str) else piece
        text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        line.append(text, f"{'bold' * bold} {_COLOURS.get(mood, '')}".strip())
    return line


class ProgressBar:
    """A bar on standard error, if that is a terminal. It is gone after the `with` block."""

    def __init__(self, description: str, total: int | None, *, hidden: bool = False) -> None:
        from rich import progress

        console = _console(stderr=True)
        hidden = hidden or not console.is_terminal
        console.quiet = hidden  # older releases of rich print an empty line even if disabled
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            auto_refresh=False,  # its thread might hold a lock while a process is forked
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=hidden,
        )
        self._task = self._bar.add_task(printable(description), total=total)
        self._done, self._drawn = 0, 0.0

    def __enter__(self) -> ProgressBar:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def describe(self, description: str) -> None:
        self._draw(description=printable(description))

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._draw()

    def say(self, *lines: Piece) -> None:
        """Print these lines on standard output, above the bar."""
        self._bar.stop()
        for line in lines:
            say(line)
        self._bar.start()

    def _draw(self, description: str | None = None) -> None:
        self._drawn = time.monotonic()
        self._bar.update(self._task, completed=self._done, description=description, refresh=True)


def page(template: Path, **values: Any) -> str:
    """Render a template that extends `frame.html`. The page loads nothing and runs nothing."""
    import jinja2

    def shown(value: Any) -> Any:
        # A subclass of `str` is markup that a macro has made.
        return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        finalize=shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template.name).render(values)


def check_folder(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """An option's callback, so that a long command fails before its work and not after it."""
    if path is not None and not (
        path.parent.is_dir() and os.access(path.parent, os.W_OK | os.X_OK)
    ):
        raise click.BadParameter(printable(f"cannot write in {path.parent}."))
    return path


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        problem = f"cannot write {path} ({error.strerror}). Give a file in another folder."
        raise click.ClickException(printable(problem)) from None
