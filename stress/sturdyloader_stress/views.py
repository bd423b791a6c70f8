"""The report in a terminal, as plain lines in a log, and as a page."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jinja2
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from sturdyloader_stress import report as reports
from sturdyloader_stress.exchange import Place, host_name
from sturdyloader_stress.report import Record, label
from sturdyloader_stress.units import number

_COLOURS = {
    **dict.fromkeys(("ok", "pass", "passed"), "green"),
    **dict.fromkeys(("warning", "skipped"), "yellow"),
    **dict.fromkeys(("problem", "fail", "failed"), "red"),
}


def advice(report: Record) -> list[tuple[Record, list[str]]]:
    """Return each distinct warning and problem, worst first, with the nodes that have it."""
    grouped: dict[Any, tuple[Record, list[str]]] = {}
    for node in report["nodes"]:
        for finding in node["findings"]:
            if finding["level"] != "ok":
                key = finding["check"], finding["value"], finding["level"]
                grouped.setdefault(key, (finding, []))[1].append(label(node, report))
    return sorted(grouped.values(), key=lambda pair: pair[0]["level"] != "problem")


def scenarios(report: Record) -> list[str]:
    return list(dict.fromkeys(r["scenario"] for node in report["nodes"] for r in node["results"]))


def loaders(report: Record) -> list[str]:
    return list(dict.fromkeys(r["loader"] for node in report["nodes"] for r in node["results"]))


def result_of(node: Record, scenario: str, loader: str) -> Record | None:
    found = (r for r in node["results"] if (r["scenario"], r["loader"]) == (scenario, loader))
    return next(found, None)


def harm(finding: Record) -> str:
    who = (
        "both the stock loaders and sturdyloader"
        if finding["harms"] == "both"
        else finding["harms"]
    )
    return f"Harms {who}."


def plain(text: object) -> str:
    """Spell out line breaks, escape sequences and what else a terminal would act on."""
    spelt = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return spelt.encode(encoding, "backslashreplace").decode(encoding)


def _text(text: object, mood: str = "") -> Text:
    return Text(plain(text), _COLOURS.get(mood, ""))


class Steps:
    def __init__(self, bar: Progress, total: int, place: Place) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=total)
        self._prefix = f"{host_name()} (rank {place.rank}): " if place.size > 1 else ""

    def begin(self, scenario: str, loader: str) -> None:
        self._bar.update(self._task, description=f"{scenario} ({loader})", refresh=True)

    def end(self, result: Record) -> None:
        self._bar.advance(self._task)
        line = "{status:8}{scenario} ({loader}): {detail}".format(**result)
        self._bar.console.print(_text(self._prefix + line, result["status"]), soft_wrap=True)


@contextlib.contextmanager
def progress(total: int, place: Place) -> Iterator[Steps]:
    console = Console()
    # No thread refreshes it, as one might hold a lock while a scenario is forked.
    with Progress(
        *(TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal or place.size > 1,
    ) as bar:
        yield Steps(bar, total, place)


def show(report: Record) -> None:
    console, nodes = Console(), report["nodes"]

    def say(text: object = "", mood: str = "") -> None:
        console.print(_text(text, mood), soft_wrap=True)

    if scenarios(report):
        if console.is_terminal:  # a log has had a line for each result
            _table(console, ["Scenario", *loaders(report)], _results(report))
    else:
        _table(console, ["Check", "", reports.label(nodes[0], report)], _checks(nodes[0]))
    for finding, names in advice(report):
        where = f" on {', '.join(names)}" if len(nodes) > 1 else ""
        say()
        say(
            f"{finding['level'].upper()}{where}: {finding['check']}: {finding['value']}",
            finding["level"],
        )
        say(f"  {finding['text']} {harm(finding)}")
        for place, fix in finding["fixes"].items():
            say(f"  Fix ({place}): {fix}")
    say()
    for node in nodes:
        workers = node.get("recommended_workers")
        suggestion = f". Recommended workers per rank: {workers}." if workers else ""
        say(f"{reports.label(node, report)}: {node['verdict']}{suggestion}", node["verdict"])
        for remark in node["remarks"]:
            say(f"  {remark['kind']}: {remark['text']}")
    say(reports.headline(report), report["verdict"])


def _checks(node: Record) -> list[list[Text]]:
    return [
        [_text(each["check"]), _text(each["level"], each["level"]), _text(each["value"])]
        for each in node["findings"]
    ]


def _results(report: Record) -> list[list[Text]]:
    def cell(scenario: str, loader: str) -> Text:
        found = [result_of(node, scenario, loader) for node in report["nodes"]]
        if len(found) == 1 and (only := found[0]):
            return _text(only["status"], only["status"]) + _text(f": {only['detail']}")
        tally = Counter(result["status"] if result else "missing" for result in found)
        return Text(", ").join(_text(f"{n} {status}", status) for status, n in tally.items())

    return [
        [_text(scenario), *(cell(scenario, loader) for loader in loaders(report))]
        for scenario in scenarios(report)
    ]


def _table(console: Console, headings: list[str], rows: list[list[Text]]) -> None:
    if not console.is_terminal:
        for first, second, third in rows:
            console.print(Text(f"{second.plain:8}{first.plain}: {third.plain}"), soft_wrap=True)
        return
    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(_text(heading), overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def render(report: Record) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("nodes.html").render(
        report=report,
        headline=reports.headline(report),
        label=lambda node: reports.label(node, report),
        views=sys.modules[__name__],
        charts=_charts(report),
        number=number,
    )


def _charts(report: Record) -> dict[str, list[Record]]:
    """Return each scenario's bars, with widths in per cent of the longest."""
    charts: dict[str, list[Record]] = {}
    for node in report["nodes"]:
        for result in node["results"]:
            for point in result["throughput"]:
                bar = {"node": node, "loader": result["loader"], **point}
                charts.setdefault(result["scenario"], []).append(bar)
    for bars in charts.values():
        longest = max(bar["rate"] for bar in bars) or 1
        bars.sort(key=lambda bar: (bar["node"]["rank"], bar["workers"]))
        for bar in bars:
            bar["width"] = round(100 * bar["rate"] / longest, 1)
    return charts
