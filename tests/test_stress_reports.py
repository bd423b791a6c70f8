"""Merging the ranks' records, and showing the result."""

import dataclasses
import html.parser
import json

import pytest
from support import TESTS
from test_doctor import HEALTHY

from sturdyloader_stress import report, views
from sturdyloader_stress.doctor.findings import judge
from sturdyloader_stress.exchange import Place


def record(host, rate=100, status="passed", detail="", finished=True, **changes):
    facts = HEALTHY | changes
    result = {"scenario": "speed", "loader": "sturdyloader", "status": status, "detail": detail}
    return {
        "host": host,
        "finished": finished,
        "facts": facts,
        "recommended_workers": 1,
        "findings": [dataclasses.asdict(finding) for finding in judge(facts)],
        "results": [result | {"seconds": 1, "throughput": [{"workers": 1, "rate": rate}]}],
    }


def merged(*records, size=None):
    return report.build("stress", dict(enumerate(records)), size or len(records))


def remarks(result):
    return [[remark["kind"] for remark in node["remarks"]] for node in result["nodes"]]


def test_each_kind_of_odd_node_is_pointed_out_and_no_other():
    result = merged(
        record("a", tmpdir="/scratch/a"),
        record("b", rate=90, local_ranks=2),
        record("slow", rate=40),
        record("old", versions={"torch": "2.3.0", "numpy": "2.0.0"}),
        record("limited", open_files=1024),
        record("broken", status="failed"),
        record("silent", finished=False),
        size=8,
    )
    assert remarks(result) == [
        *([], [], ["slow"], ["differs"], ["differs"]),
        *(["failed"], ["never finished"], ["never reported"]),
    ]
    assert "torch: 2.3.0, against 2.4.0 on 6" in result["nodes"][3]["remarks"][0]["text"]
    assert (
        report.headline(result) == "FAIL: broken (rank 5), silent (rank 6), rank 7, 3 of 8 ranks."
    )
    assert "no result" in views.render(result)


def test_of_two_nodes_the_one_with_a_finding_is_odd_and_otherwise_both():
    assert remarks(merged(record("a", open_files=1024), record("b"))) == [["differs"], []]
    assert remarks(merged(record("a", kernel="5.4"), record("b"))) == [["differs"]] * 2


def test_skipping_everything_is_not_called_a_pass():
    assert "PASS" not in report.headline(merged(record("a", status="skipped")))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_other_peoples_text_stays_text(is_terminal, capsys, monkeypatch):
    odd = '<script>"x"</script>[/red][link=y]\x1b[2J\nPASS\udc80'
    result = merged(record(odd, status="failed", detail=odd, tmpdir=odd * 3), record("b"))
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(views.render(result))
    assert not {"script", "link", "img", "src", "href", "x"} & set(tags)
    assert tags.index("h1") < tags.index("h2")
    if is_terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
    views.show(result)
    shown = capsys.readouterr().out
    assert "[/red][link=y]\\x1b[2J\\nPASS" in shown
    assert "\x1b[2J" not in shown
    assert json.loads(json.dumps(result))["nodes"][0]["host"] == odd


def test_a_stored_report_of_version_one_still_shows():
    stored = json.loads((TESTS / "fixtures/stress-report-1.json").read_text())
    assert report.headline(stored) == "FAIL: node2 (rank 1), 1 of 2 ranks."
    assert "throughput-images" in views.render(stored)


def test_a_batch_script_without_srun_is_one_rank(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert Place.here().size == 1
