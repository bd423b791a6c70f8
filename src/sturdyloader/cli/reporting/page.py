"""The report as one page that loads nothing and runs nothing."""

import jinja2

from sturdyloader.cli.reporting import plots, sections
from sturdyloader.cli.reporting.phrases import moment
from sturdyloader.events.records import Record
from sturdyloader.text.causes import printable

_MOST_ROWS = 20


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
            "overview": sections.overview(run, _MOST_ROWS),
            "incidents": sections.incidents(run, _MOST_ROWS),
            "ranks": plots.of_run(run),
        }
        for run in sections.runs_in_full(report)
    ]
    return templates.get_template("page.html").render(
        target=printable(report["target"]),
        made=moment(report["time"], "%Y-%m-%d %H:%M %Z"),
        preface=sections.preface(report, _MOST_ROWS),
        runs=runs,
    )
