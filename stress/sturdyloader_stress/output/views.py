"""The arrangements of a report that the terminal and the page share."""

from typing import Any

from sturdyloader_stress.report import Record, label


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
