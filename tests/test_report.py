"""`sturdyloader report`."""

import json
import multiprocessing
import re
import shutil
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from report import write_month
from support import TESTS, kill_worker, run, wait_until

from sturdyloader import DataLoader, Policy
from sturdyloader.cli.main import main
from sturdyloader.events.records import FORMAT

FIXTURE = TESTS / "fixtures" / "run-log-1"
GIB = 1 << 30
T0 = 1_700_000_000


@pytest.fixture
def report(tmp_path_factory):
    """Returns the terminal's text, the JSON and the page."""

    def make(target):
        out = tmp_path_factory.mktemp("out")
        files = ["--json", str(out / "r.json"), "--html", str(out / "r.html")]
        result = CliRunner().invoke(main, ["report", str(target), *files], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        document = json.loads((out / "r.json").read_text(), parse_constant=pytest.fail)
        return result.output, document, (out / "r.html").read_text(encoding="utf-8")

    return make


def event(kind, at, **facts):
    return {"event": kind, "time": T0 + at, "loader": "DataLoader 1", **facts}


def figures(at, **facts):
    usual = {"batches": at, "restarts": 0, "skipped": 0, "inexact": 0, "waited": at / 100}
    usual |= {"verdict": "keeping up", "workers": 4, "memory": GIB, "trainer_memory": GIB // 2}
    return event("figures", at, **usual | {"limit": 8 * GIB, "limit_from": "its cgroup"} | facts)


def death(at, **facts):
    usual = {"cause": "SIGSEGV", "activity": "while loading sample 7", "worker": 0, "pid": 9}
    return event("death", at, **usual | facts)


def write_log(folder, *lines, name="sturdyloader_1.jsonl", at=0, **header):
    usual = {"format": FORMAT, "version": 1, "host": "node17", "pid": 5, "rank": None, "cpus": 16}
    usual |= {"created": T0 + at - 3, "program": "train.py", "part": 0}
    folder.mkdir(parents=True, exist_ok=True)
    lines = [event("start", at, **usual | header), *lines]
    (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / name


def test_a_log_of_version_1_opens_whole(report):
    """Two real ranks. One raised, and the other was killed."""
    text, document, page = report(FIXTURE)
    assert (document["format"], document["version"]) == ("sturdyloader report", 1)
    assert document["notes"] == []
    (only,) = document["runs"]
    (job,) = only["jobs"]
    assert [(p["rank"], p["how"]) for p in job["processes"]] == [(1, "unknown"), (0, "failed")]
    assert only["totals"] == {"batches": 132, "restarts": 12, "skipped": 4, "inexact": 0}
    causes = [(each["cause"], each["count"]) for each in only["deaths"]["causes"]]
    assert causes == [("SIGSEGV", 10), ("SIGKILL", 2)]
    assert [each["sample"] for each in only["left_out"]] == ["sample 21", "sample 50"]
    assert only["waiting"]["verdict"] == "waiting on storage"
    for words in ("RuntimeError: CUDA out of memory", "in __getitem__", "--fetch-threads 16"):
        assert words in text and words in page
    assert page.count("<svg") == 6 and page.count('class="marks death"') == 2
    assert not re.search(r"<script|<link|src=|href=|url\(", page)


def test_a_real_run_while_it_runs_and_after_kill_9(tmp_path, report):
    context = multiprocessing.get_context("fork")
    is_ready = context.Event()

    def train():
        loader = DataLoader(range(99), num_workers=1, policy=Policy(log_dir=tmp_path / "logs"))
        for index, _ in enumerate(loader):
            if index == 3:
                kill_worker(loader, 0)
            if index == 30:
                is_ready.set()
                time.sleep(120)

    (trainer := context.Process(target=train)).start()
    try:
        assert is_ready.wait(60)
        wait_until(lambda: report(tmp_path)[1]["runs"][0]["deaths"]["all"])
        assert "logs: The run is still running." in report(tmp_path)[0]
    finally:
        trainer.kill()
        trainer.join()
    text, document, _ = report(tmp_path / "logs")
    assert "stopped without saying why" in text and "Memory in use was" in text
    assert [each["worker"] for each in document["runs"][0]["deaths"]["all"]] == [0]


def test_it_imports_neither_torch_nor_numpy(tmp_path):
    command = ["-m", "sturdyloader", "report", FIXTURE, "--html", tmp_path / "page.html"]
    imports = run([sys.executable, "-X", "importtime", *command]).stderr.splitlines()
    assert not {line.rpartition("|")[2].strip() for line in imports} & {"torch", "numpy"}


def test_without_an_end(tmp_path, report):
    def how(**header):
        write_log(tmp_path, **header)
        return report(tmp_path)[1]["runs"][0]["how"]

    me = {"host": socket.gethostname(), "pid": psutil.Process().pid}
    assert how(**me, created=psutil.Process().create_time()) == "running"
    assert how(**me) == "unknown"  # an earlier process had that pid
    assert how(at=time.time() - T0) == "probably running"
    write_log(tmp_path, figures(50), figures(60, memory=7.9 * GIB))
    text = report(tmp_path)[0]
    assert "7.9 GiB of 8 GiB" in text and "probably killed for lack of memory" in text
    assert "--mem" in text


def test_ranks_restarts_and_folds_are_told_apart(tmp_path, report):
    fold = tmp_path / "fold_0"
    for rank in (0, 1):
        write_log(fold, figures(100), name=f"sturdyloader_a{rank}.jsonl", rank=rank, at=rank)
        lines = figures(900, batches=50), event("end", 901, how="exited")
        write_log(fold, *lines, name=f"sturdyloader_b{rank}.jsonl", rank=rank, at=101 + rank)
    shutil.copy(fold / "sturdyloader_a0.jsonl", fold / "sturdyloader_a0 copy.jsonl")
    write_log(tmp_path / "fold_1", event("end", 9, how="interrupted"), pid=6)
    first, second = report(tmp_path)[1]["runs"]
    assert [(job["how"], len(job["processes"])) for job in first["jobs"]] == [
        ("unknown", 2),
        ("exited", 2),
    ]
    assert (first["totals"]["batches"], len(first["series"])) == (300, 2)
    assert (second["name"], second["how"]) == ("fold_1", "interrupted")


def test_dropped_parts_are_said_and_the_totals_stay_right(tmp_path, report):
    earlier = figures(1000, restarts=70), death(1001)
    write_log(tmp_path, *earlier, name="sturdyloader_1.earlier.jsonl", part=3)
    latest = write_log(tmp_path, death(1050), figures(1100, restarts=72), part=4)
    for target in (tmp_path, latest):
        text, document, _ = report(target)
        (only,) = document["runs"]
        assert "lacks 3 earlier parts" in text and "72 restarts" in text
        assert (only["totals"]["batches"], len(only["deaths"]["all"])) == (1100, 2)
        assert {point["rate"] for point in only["series"][0]["jobs"][0]["pace"]} == {1}


@pytest.mark.parametrize("part", [0, 2])
@pytest.mark.parametrize("jump", [-800_000_000, 800_000_000])
def test_a_clock_that_jumps_by_decades_gives_no_more_points(jump, part, tmp_path, report):
    lines = figures(5), figures(6, time=T0 + jump), death(jump + 1), figures(7, time=T0 + jump + 5)
    _, document, _ = report(write_log(tmp_path, *lines, part=part))
    (only,) = document["runs"]
    assert len(only["series"][0]["jobs"][0]["pace"]) <= 240
    assert len(only["deaths"]["all"]) == 1


def test_what_cannot_be_read_is_noted_and_the_rest_is_read(tmp_path, report):
    foreign = [[], 5, {"time": T0}, figures(2, batches="many"), figures(3, waited=float("nan"))]
    foreign += [death(4, worker=[]), death(1e300), death(5, pid=float("inf"))]
    path = write_log(tmp_path, *foreign, event("new", 6), death(7, new=1), figures(8), version=2)
    path.write_bytes(path.read_bytes() + b'\n\r\n\xff\x00\n{"event": "dea')
    (tmp_path / "sturdyloader_2.jsonl").write_text("a,b\n")
    text, document, _ = report(tmp_path)
    for words in ("format version 2", "9 lines of", "is incomplete", "is not a run log"):
        assert words in text
    (only,) = document["runs"]
    assert (only["totals"]["batches"], len(only["deaths"]["all"])) == (8, 1)


def test_a_file_without_its_first_line(tmp_path, report):
    (tmp_path / "tail.txt").write_text(json.dumps(death(1)) + "\n")
    text = report(tmp_path / "tail.txt")[0]
    assert "lacks its first line" in text and "while loading sample 7" in text


@pytest.mark.parametrize(
    ("name", "words"),
    [("missing", "cannot read"), (".", "holds no run log"), ("notes.txt", "is not a run log")],
)
def test_no_log(name, words, tmp_path):
    (tmp_path / "notes.txt").write_text("hello\n")
    result = CliRunner().invoke(main, ["report", str(tmp_path / name)])
    assert result.exit_code == 2 and words in result.output and "--log-dir" in result.output


def test_an_output_that_cannot_be_written(tmp_path):
    result = CliRunner().invoke(main, ["report", str(FIXTURE), "--html", str(tmp_path / "a/b")])
    assert result.exit_code == 1 and "cannot write" in result.output


def test_subfolders_are_searched_as_deep_as_nnunets_folds(tmp_path, report):
    fold = Path("Dataset001_Liver", "nnUNetTrainer__nnUNetPlans__3d_fullres", "fold_0")
    for pid, folder in enumerate([fold, fold / "validation", ".hidden"]):
        write_log(tmp_path / folder, pid=pid)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to("nowhere")
    _, document, _ = report(tmp_path)
    assert ([each["name"] for each in document["runs"]], document["notes"]) == ([str(fold)], [])
    assert len(report(tmp_path / fold)[1]["runs"]) == 2


def test_samples_recoveries_and_memory(tmp_path, report):
    write_log(
        tmp_path,
        *(event("left_out", 1, sample=name, cause="OSError") for name in ("a", "b", "c")),
        *(event("returned", 2, sample=name) for name in ("a", "c")),
        event("left_out", 3, sample="c", cause="OSError"),
        event("inexact", 4, cause="it has no state", consequence="it goes on with new seeds"),
        event("memory", 5, action="prefetched less", text="which frees 1 GiB."),
        event("task_failed", 6, sample="case 4", cause="SIGKILL"),
        event("launcher_death", 7, cause="SIGTERM"),
    )
    text, document, _ = report(tmp_path)
    back = {each["sample"]: each["came_back"] for each in document["runs"][0]["left_out"]}
    assert back == {"a": True, "b": False, "c": False}
    for words in ("1 came back", "new seeds", "frees 1 GiB", "case 4: SIGKILL", "The launcher"):
        assert words in text


NNUNET = {"program": "nnUNetv2_train"}


@pytest.mark.parametrize(
    ("verdict", "header", "said", "unsaid"),
    [
        ("short of CPU", {}, "Raise num_workers from 4 to at most 15", "fetch"),
        ("short of CPU", {"cpus": 4}, "raising it alone will not help", "at most"),
        ("short of CPU", NNUNET, "Raise nnUNet_n_proc_DA from 4", "num_workers"),
        ("waiting on storage", {}, "Policy(fetch_threads=16)", "nnUNet"),
        ("waiting on storage", NNUNET, "Copy nnUNet_preprocessed", "fetch"),
        ("keeping up", {}, "persistent_workers=True", "fetch_threads"),
    ],
)
def test_advice(verdict, header, said, unsaid, tmp_path, report):
    """Neither a long time after the last batch nor a later job without batches hides the wait."""
    lines = [figures(at, batches=100, waited=40, verdict=verdict) for at in (100, 9000)]
    write_log(tmp_path, *lines, **header)
    write_log(tmp_path, figures(9900, waited=0), name="sturdyloader_2.jsonl", at=9500)
    text, document, _ = report(tmp_path)
    advice = " ".join(document["runs"][0]["advice"])
    assert "40% of the time" in text and said in advice and unsaid not in advice


@pytest.mark.parametrize("verdict", ["short of CPU", "waiting on storage"])
def test_more_workers_are_not_advised_when_memory_is_full(verdict, tmp_path, report):
    full = figures(100, waited=40, verdict=verdict, memory=7.8 * GIB)
    write_log(tmp_path, full, event("end", 100, how="exited"))
    advice = report(tmp_path)[1]["runs"][0]["advice"]
    assert advice and "num_workers from" not in " ".join(advice)


def test_a_long_wait_is_plotted_where_it_was(tmp_path, report):
    lines = [figures(at, batches=1, waited=0) for at in range(0, 20, 2)]
    write_log(tmp_path, *lines, figures(20, batches=2, waited=10))
    pace = report(tmp_path)[1]["runs"][0]["series"][0]["jobs"][0]["pace"]
    assert [point["wait_share"] for point in pace] == [0] * 5 + [1] * 5


def test_thousands_of_loaders_and_deaths_give_a_short_summary(tmp_path, report):
    lines, gone = [], {"workers": 0, "pool_size": 2}
    for n in range(1, 2001):
        facts = {"loader": f"DataLoader {n}", "sample": f"sample {n}", "cause": "SIGBUS"}
        lines += [figures(n, loader=facts["loader"], batches=3, waited=0.5, **gone)]
        lines += [death(n, activity=f"while loading sample {n}"), event("left_out", n, **facts)]
        lines += [event("warning", n, text=f"worker {n} is slow")]
    write_log(tmp_path, *lines)
    text, document, page = report(tmp_path)
    assert "DataLoader (2,000 loaders): 6,000 batches from 2 workers" in text
    assert "2,000 deaths" in text and "Keep one loader" in text
    assert len(text.splitlines()) < 40 and len(page) < 60_000
    assert len(document["runs"][0]["deaths"]["all"]) == 2000


def test_a_month_makes_a_small_page(tmp_path, report):
    write_month(tmp_path, ranks=2, pause=1800)
    text, document, page = report(tmp_path)
    assert len(document["runs"][0]["jobs"]) == 3
    assert len(text.splitlines()) < 40 and len(page) < 100_000


def test_names_and_messages_stay_text(tmp_path, report):
    odd = "<b>x</b>[red]\x1b[2J\r\u202e\ud800"
    names = "loader", "text", "cause", "activity", "stack", "sample", "consequence", "action"
    kinds = "death", "left_out", "task_failed", "inexact", "memory", "warning"
    lines = [event(kind, 1, **dict.fromkeys(names, odd)) for kind in kinds]
    lines += [figures(9, loader=odd, limit_from=odd), event("end", 9, how="failed", text=odd)]
    write_log(tmp_path, *lines, host=odd, program=odd)
    text, _, page = report(tmp_path)
    assert r"<b>x</b>[red]\x1b[2J\r\u202e\ud800" in text and "&lt;b&gt;x" in page
    assert "<b>x" not in page and all(map(str.isprintable, (text + page).split("\n")))
