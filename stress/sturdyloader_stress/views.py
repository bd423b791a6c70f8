"""The report in a terminal, as plain lines in a log, and as a page."""

from collections import Counter
from pathlib import Path
from typing import Any

from sturdyloader.cli import output
from sturdyloader.cli.output import Piece, Styled
from sturdyloader.text.units import counted, number_text
from sturdyloader_stress.report import Record, advice_for, headline, label

_MOODS = {
    **dict.fromkeys(("ok", "pass", "passed"), "good"),
    **dict.fromkeys(("warning", "skipped"), "warning"),
    **dict.fromkeys(("problem", "fail", "failed"), "bad"),
}


def result_line(result: Record, prefix: str) -> Styled:
    line = "{status:8}{scenario} ({loader}): {detail}".format(**result)
    return _styled(prefix + line, result["status"])


def show(report: Record) -> None:
    nodes = report["nodes"]
    if not _scenarios(report):
        _show_checks(nodes[0], label(nodes[0], report))
    elif output.is_terminal():  # a log already has a line for each result
        output.table(["Scenario", *_loaders(report)], _results(report))
    for finding, names in _advice(report):
        level, where = finding["level"], f" on {', '.join(names)}" if len(nodes) > 1 else ""
        title = f"{level.upper()}{where}: {finding['check']}: {finding['value']}"
        output.say()
        output.say(_styled(title, level))
        output.say(f"  {finding['text']} {_harm(finding)}")
        for place, fix in finding["fixes"].items():
            output.say(f"  Fix ({place}): {fix}")
    output.say()
    for node in nodes:
        text = f"{label(node, report)}: {node['verdict']}"
        output.say(_styled(". ".join(filter(None, [text, advice_for(node)])), node["verdict"]))
        for remark in node["remarks"]:
            output.say(f"  {remark['kind']}: {remark['text']}")
    output.say(_styled(headline(report), report["verdict"]))


def render(report: Record) -> str:
    return output.page(
        Path(__file__).with_name("nodes.html"),
        report=report,
        headline=headline(report),
        advice=_advice(report),
        scenarios=_scenarios(report),
        loaders=_loaders(report),
        charts=_charts(report),
        moods=_MOODS,
        advice_for=advice_for,
        label=lambda node: label(node, report),
        result_of=_result_of,
        harm=_harm,
        counted=counted,
        number_text=number_text,
    )


def _styled(text: str, status: str) -> Styled:
    return Styled(text, _MOODS.get(status, "plain"))


def _show_checks(node: Record, name: str) -> None:
    checks = [(each["check"], each["level"], each["value"]) for each in node["findings"]]
    if output.is_terminal():
        rows: list[list[list[Piece]]] = [
            [[check], [_styled(level, level)], [value]] for check, level, value in checks
        ]
        output.table(["Check", "", name], rows)
    else:
        for check, level, value in checks:
            output.say(f"{level:8}{check}: {value}")


def _results(report: Record) -> list[list[list[Piece]]]:
    def cell(scenario: str, loader: str) -> list[Piece]:
        found = [_result_of(node, scenario, loader) for node in report["nodes"]]
        if len(found) == 1 and (only := found[0]):
            return [_styled(only["status"], only["status"]), f": {only['detail']}"]
        tally = Counter(result["status"] if result else "missing" for result in found)
        pieces: list[Piece] = []
        for status, count in tally.items():
            pieces += [", ", _styled(f"{count} {status}", status)]
        return pieces[1:]

    return [
        [[scenario], *(cell(scenario, loader) for loader in _loaders(report))]
        for scenario in _scenarios(report)
    ]


def _advice(report: Record) -> list[tuple[Record, list[str]]]:
    """Return each distinct warning and problem, worst first, with the nodes that have it."""
    grouped: dict[Any, tuple[Record, list[str]]] = {}
    for node in report["nodes"]:
        for finding in node["findings"]:
            if finding["level"] != "ok":
                key = finding["check"], finding["value"], finding["level"]
                grouped.setdefault(key, (finding, []))[1].append(label(node, report))
    return sorted(grouped.values(), key=lambda pair: pair[0]["level"] != "problem")


def _scenarios(report: Record) -> list[str]:
    return list(dict.fromkeys(r["scenario"] for node in report["nodes"] for r in node["results"]))


def _loaders(report: Record) -> list[str]:
    return list(dict.fromkeys(r["loader"] for node in report["nodes"] for r in node["results"]))


def _result_of(node: Record, scenario: str, loader: str) -> Record | None:
    found = (r for r in node["results"] if (r["scenario"], r["loader"]) == (scenario, loader))
    return next(found, None)


def _harm(finding: Record) -> str:
    who = (
        "both the stock loaders and sturdyloader"
        if finding["harms"] == "both"
        else finding["harms"]
    )
    return f"Harms {who}."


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
