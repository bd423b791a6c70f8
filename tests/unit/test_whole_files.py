import os
import subprocess
import sys
from pathlib import Path

import pytest

from sturdyloader.platform.whole_files import UNFINISHED, written_aside


def write(path, text="new"):
    with written_aside(str(path)) as draft:
        Path(draft).write_text(text)
        return draft


def test_the_earlier_file_stays_until_the_new_one_is_whole_and_passes_on_its_mode(tmp_path):
    (path := tmp_path / "a.txt").write_text("earlier")
    path.chmod(0o640)
    with pytest.raises(ZeroDivisionError), written_aside(str(path)) as draft:
        Path(draft).write_text("half")
        assert (Path(draft).name, path.read_text()) == ("a.txt", "earlier")
        raise ZeroDivisionError
    assert (os.listdir(tmp_path), path.read_text()) == (["a.txt"], "earlier")
    write(path)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)


def test_what_is_no_plain_file_is_written_as_it_is(tmp_path):
    assert write(os.devnull) == os.devnull
    with pytest.raises(FileNotFoundError, match="absent/a"):
        write(tmp_path / "absent/a")


def test_leftovers_go_only_if_their_writer_has_gone(tmp_path):
    code = (
        "import sys; from sturdyloader.platform.whole_files import written_aside\n"
        "with written_aside(sys.argv[1]): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "a"], **pipes) as writer:
        writer.stdout.readline()
        (other_node := tmp_path / UNFINISHED / "0-1-2").mkdir()
        write(tmp_path / "b")
        assert len(os.listdir(tmp_path / UNFINISHED)) == 2
        writer.kill()
    write(tmp_path / "b")
    assert os.listdir(tmp_path / UNFINISHED) == [other_node.name]
    os.utime(other_node, (0, 0))
    write(tmp_path / "b")
    assert os.listdir(tmp_path) == ["b"]
