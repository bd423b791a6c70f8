"""The report as one page that loads nothing and runs nothing."""

import jinja2

from sturdyloader_stress import report as reports
from sturdyloader_stress.output import views
from sturdyloader_stress.report import Record
from sturdyloader_stress.units import number


def render(report: Record) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        report=report,
        headline=reports.headline(report),
        label=lambda node: reports.label(node, report),
        views=views,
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
