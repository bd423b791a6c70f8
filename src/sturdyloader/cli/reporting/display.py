"""The report as lines of text, and as a page."""

from pathlib import Path

from sturdyloader.cli import output
from sturdyloader.cli.output import Styled
from sturdyloader.cli.reporting import plots, sections
from sturdyloader.events.records import Record

_TERMINAL_ROWS, _PAGE_ROWS = 6, 20  # the most of each list


def show(report: Record) -> None:
    for section in sections.preface(report, _TERMINAL_ROWS):
        _show(section)
        output.say()
    for number, run in enumerate(sections.runs_in_full(report)):
        if number:
            output.say()
        head = sections.headline(run)
        output.say(Styled(f"{head.title}: {head.summary}", head.mood, bold=True))
        output.say()
        overview = sections.overview(run, _TERMINAL_ROWS)
        for section in overview + sections.incidents(run, _TERMINAL_ROWS):
            _show(section)


def _show(section: sections.Section) -> None:
    title = f"{section.title}: " if section.summary else f"{section.title}:"
    output.paragraph(Styled(title, section.mood, bold=True), section.summary, "  ")
    for row in section.rows:
        output.paragraph(Styled(f"  {row.when}  " if row.when else "  - "), row.text, "    ")
        for line in row.details:
            output.say(f"      {line}")
    for loader, transforms in section.bars:
        output.say(f"  The workers' time in {loader}:")
        for each in transforms:
            output.say(f"      {each['share']:4.0%}  {each['name']}  {each['file']}:{each['line']}")


def render(report: Record) -> str:
    runs = [
        {
            "head": sections.headline(run),
            "overview": sections.overview(run, _PAGE_ROWS),
            "incidents": sections.incidents(run, _PAGE_ROWS),
            "ranks": plots.of_run(run),
        }
        for run in sections.runs_in_full(report)
    ]
    return output.page(
        Path(__file__).with_name("runs.html"),
        target=report["target"],
        made=sections.moment(report["time"], "%Y-%m-%d %H:%M %Z"),
        preface=sections.preface(report, _PAGE_ROWS),
        runs=runs,
    )
