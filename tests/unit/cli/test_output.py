"""The frame that all commands write through."""

import io
import re
import sys

import pytest

from sturdyloader.cli import output
from sturdyloader.cli.output import Styled

pytestmark = pytest.mark.portable

ODD = "<b>x</b>[/red]:smile:\x1b[2J\r\u202e\ud800"
SPELT = r"<b>x</b>[/red]:smile:\x1b[2J\r\u202e\ud800"


@pytest.fixture(autouse=True)
def _in_a_log(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "70")


@pytest.fixture
def in_a_terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


def without_colours(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


@pytest.mark.parametrize(
    "write",
    [
        lambda: output.say(Styled(ODD, "bad")),
        lambda: output.paragraph(Styled("Title: "), ODD, "  "),
        lambda: output.table([ODD], []),
        lambda: output.table(["Heading"], [[[ODD]]]),
    ],
)
def test_other_peoples_text_stays_text_in_a_terminal(write, in_a_terminal, capsys):
    write()
    shown = without_colours(capsys.readouterr().out)
    assert SPELT in shown and shown.replace("\n", "").isprintable()


def test_other_peoples_text_stays_text_on_a_page(tmp_path):
    template = tmp_path / "test.html"
    template.write_text('{% extends "frame.html" %}{% block body %}{{ text }}{% endblock %}')
    page = output.page(template, text=ODD)
    assert SPELT.replace("<", "&lt;").replace(">", "&gt;") in page
    assert "default-src 'none'" in page and ".good {" in page


def test_what_the_encoding_lacks_is_spelt_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    output.say("case_\u809d")
    assert written.getvalue().strip() == rb"case_\u809d"


def test_a_log_gets_whole_lines_without_colour_or_a_bar(capsys):
    with output.ProgressBar("Reading", 2) as bar:
        bar.advance()
        bar.say(Styled("found", "bad"))
    output.paragraph(Styled("Title: ", "good", bold=True), "word " * 40 + "end", "  ")
    assert capsys.readouterr() == ("found\nTitle: " + "word " * 40 + "end\n", "")


def test_a_terminal_gets_wrapped_lines_and_a_bar(in_a_terminal, capsys):
    output.paragraph(Styled("Title: ", "good"), "word " * 40 + "end", "  ")
    first, *rest = without_colours(capsys.readouterr().out).splitlines()
    assert first.startswith("Title: word") and all(line.startswith("  ") for line in rest)
    assert max(map(len, [first, *rest])) <= 70 and " ".join([first, *rest]).count("word") == 40
    with output.ProgressBar("", 2) as bar:
        bar.advance()
        bar.describe("[red]Reading")
    assert re.search(r"\[red\]Reading .* 1/2", without_colours(capsys.readouterr().err))
