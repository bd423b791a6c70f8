"""The report as lines of text, and as a page."""

import io
import shutil
import sys
import textwrap

import click
import jinja2

from sturdyloader.cli.reporting import plots, sections
from sturdyloader.cli.reporting.sections import Section, moment
from sturdyloader.events.records import Record
from sturdyloader.text.causes import printable

_TERMINAL_ROWS = 6
_COLOURS = {"good": "green", "warning": "yellow", "bad": "red"}


_PAGE_ROWS = 20


def show(report: Record) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for section in sections.preface(report, _TERMINAL_ROWS):
        _show(section)
        click.echo()
    for number, run in enumerate(sections.runs_in_full(report)):
        head = sections.headline(run)
        line = "\n" * (number > 0) + f"{head.title}: {head.summary}\n"
        click.secho(line, fg=_COLOURS.get(head.mood), bold=True)
        for section in sections.overview(run, _TERMINAL_ROWS) + sections.incidents(
            run, _TERMINAL_ROWS
        ):
            _show(section)


def _show(section: Section) -> None:
    title = f"{section.title}:"
    text = _wrapped(f"{title} {section.summary}".rstrip(), "", "  ")
    styled = click.style(title, fg=_COLOURS.get(section.mood), bold=True)
    click.echo(text.replace(title, styled, 1))
    for row in section.rows:
        click.echo(_wrapped(row.text, f"  {row.when}  " if row.when else "  - ", "    "))
        for line in row.details:
            click.echo(f"      {line}")


def _wrapped(text: str, first: str, others: str) -> str:
    """In a file or a pipe, lines stay whole for searching."""
    if not sys.stdout.isatty():
        return first + text
    return textwrap.fill(
        text,
        shutil.get_terminal_size().columns,
        initial_indent=first,
        subsequent_indent=others,
        break_long_words=False,
        break_on_hyphens=False,
    )


def render(report: Record) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    runs = [
        {
            "head": sections.headline(run),
            "overview": sections.overview(run, _PAGE_ROWS),
            "incidents": sections.incidents(run, _PAGE_ROWS),
            "ranks": plots.of_run(run),
        }
        for run in sections.runs_in_full(report)
    ]
    return templates.get_template("page.html").render(
        target=printable(report["target"]),
        made=moment(report["time"], "%Y-%m-%d %H:%M %Z"),
        preface=sections.preface(report, _PAGE_ROWS),
        runs=runs,
    )
