"""Merging the ranks' records into one report, and finding the odd node."""

import datetime
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sturdyloader.text.units import number_text

Record = dict[str, Any]

VERSION = 1
OURS, STOCK = "sturdyloader", "stock"

_SLOW = 0.6  # of the other nodes' median
_NEARLY, _BUSY = 0.95, 0.25
_PERSONAL = {"TMPDIR", "ranks on the node"}  # their values may differ between healthy nodes


def build(command: str, records: dict[int, Record], size: int) -> Record:
    absent: Record = {"host": None, "finished": False, "facts": {}, "findings": [], "results": []}
    nodes = [{**absent, **records.get(rank, {}), "rank": rank} for rank in range(size)]
    for node in nodes:
        failures = list(_failures(node))
        node["verdict"] = "fail" if failures else "pass"
        node["remarks"] = [*failures, *_differences(node, nodes), *_slowness(node, nodes)]
    return {
        "format": f"sturdyloader {command}",
        "version": VERSION,
        "created": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "verdict": "pass" if all(node["verdict"] == "pass" for node in nodes) else "fail",
        "nodes": nodes,
    }


def best_workers(node: Record) -> int | None:
    """Return the fewest that came near the best rate, in the most lifelike scenario run."""
    results = {each["scenario"]: each for each in node["results"] if each["loader"] == OURS}
    for name in "throughput-nnunet", "throughput-images", "throughput-volumes":
        if points := results.get(name, {}).get("throughput"):
            best = max(point["rate"] for point in points)
            return int(min(each["workers"] for each in points if each["rate"] >= _NEARLY * best))
    return None


def advice_for(node: Record) -> str:
    text = ""
    if workers := node.get("recommended_workers"):
        source = ", as measured" if node.get("is_measured") else ""
        text = f"Recommended workers per rank: {workers}{source}."
    if (share := node.get("busy_share", 0)) > _BUSY:
        text += (
            f" The node's cores were {share:.0%} busy at the start, so its rates may be too low."
        )
    return text


def label(node: Record, report: Record) -> str:
    if node["host"] is None:
        return f"rank {node['rank']}"
    return (
        f"{node['host']} (rank {node['rank']})" if len(report["nodes"]) > 1 else str(node["host"])
    )


def headline(report: Record) -> str:
    nodes = report["nodes"]
    failed = [label(node, report) for node in nodes if node["verdict"] == "fail"]
    if failed:
        text = f"FAIL: {', '.join(failed)}"
        return text + (f", {len(failed)} of {len(nodes)} ranks." if len(nodes) > 1 else ".")
    text = "PASS: sturdyloader works " + (
        "here." if len(nodes) == 1 else f"on all {len(nodes)} ranks."
    )
    results = [result for node in nodes for result in node["results"]]
    ours = [result for result in results if result["loader"] == OURS]
    if ours and not any(result["status"] == "passed" for result in ours):
        return "NOTHING RAN: every scenario was skipped."
    counts = {
        "Warnings": {f["check"] for node in nodes for f in node["findings"] if f["level"] != "ok"},
        "Skipped": {each["scenario"] for each in ours if each["status"] == "skipped"},
        "Odd ranks": {node["rank"] for node in nodes if node["remarks"]},
        "Failed by the stock loaders": {r["scenario"] for r in results if r["status"] == "failed"},
    }
    return text + "".join(f" {name}: {len(found)}." for name, found in counts.items() if found)


def _remark(kind: str, text: str) -> Record:
    return {"kind": kind, "text": text}


def _failures(node: Record) -> Iterator[Record]:
    if node["host"] is None:
        yield _remark("never reported", "It did not start, or cannot reach rank 0.")
    elif not node["finished"]:
        yield _remark("never finished", f"It fell silent after {len(node['results'])} results.")
    for finding in node["findings"]:
        if finding["level"] == "problem":
            yield _remark("failed", f"{finding['check']}: {finding['value']}.")
    for result in node["results"]:
        if result["loader"] == OURS and result["status"] == "failed":
            yield _remark("failed", f"{result['scenario']}: {result['detail']}")


def _differences(node: Record, nodes: list[Record]) -> Iterator[Record]:
    for check, (value, is_fine) in _settings(node).items():
        others = [_settings(other).get(check) for other in nodes if other is not node]
        tally = Counter(setting for setting in others if setting is not None)
        agreeing = 1 + tally.pop((value, is_fine), 0)
        if not tally:
            continue
        # In a tie, as between two nodes, the one that is in order is not the odd one.
        (usual, usual_is_fine), count = max(tally.items(), key=lambda item: (item[1], item[0][1]))
        if (agreeing, is_fine) <= (count, usual_is_fine):
            yield _remark("differs", f"{check}: {value}, against {usual} on {count} of the others.")


def _settings(node: Record) -> dict[str, tuple[str, bool]]:
    settings = {
        finding["check"]: (finding["value"], finding["level"] == "ok")
        for finding in node["findings"]
        if finding["check"] != "versions"
    }
    for check in _PERSONAL & settings.keys():
        settings[check] = ("usable", True) if settings[check][1] else settings[check]
    facts = node["facts"]
    versions = {**facts["versions"], "kernel": facts["kernel"]} if facts else {}
    return settings | {name: (text, True) for name, text in versions.items()}


def _slowness(node: Record, nodes: list[Record]) -> Iterator[Record]:
    for scenario, rate in _best_rates(node).items():
        others = [_best_rates(other).get(scenario) for other in nodes if other is not node]
        rates = [each for each in others if each]
        if rates and rate < _SLOW * (usual := statistics.median(rates)):
            text = f"{number_text(rate)} batches/s, against {number_text(usual)} on the others."
            yield _remark("slow", f"{scenario}: {text}")


def _best_rates(node: Record) -> dict[str, float]:
    return {
        result["scenario"]: max(point["rate"] for point in result["throughput"])
        for result in node["results"]
        if result["loader"] == OURS and result["throughput"]
    }
