"""A report replaces and removes only what a report wrote."""

import errno
from pathlib import Path

from tests.pretrain.report.pages import report
from tests.support import error_of, file_contents, status_of

MINE = {"plots/mine.png": b"a figure", "tables/mine.html": b"<h3>Mine", "tables/old/a.csv": b"1"}


def test_the_users_files_stay_and_a_reports_stale_ones_go(trained, tmp_path):
    report(tmp_path, trained("mdlm"), trained("ar", budget__flops=2e8), "--samples", 0)
    assert (tmp_path / "plots/nll.2.png").exists()
    (tmp_path / "tables/old").mkdir()
    for name, content in MINE.items():
        (tmp_path / name).write_bytes(content)
    report(tmp_path, trained("mdlm"), "--samples", 0)
    found = file_contents(tmp_path)
    assert MINE.items() <= found.items()
    assert [name for name in found if ".2." in name] == []


def test_nothing_of_the_users_is_overwritten(trained, tmp_path, capsys):
    command = ["report", trained("mdlm"), "--samples", 0, "--out", tmp_path]
    (tmp_path / "index.html").write_text("mine")
    assert "not a report" in error_of(capsys, *command)
    (tmp_path / "index.html").unlink()
    assert status_of(*command) == 0
    (tmp_path / "tables/verdict.tex").write_text("edited for the paper")
    before = file_contents(tmp_path)
    assert "verdict.tex is not as a report wrote it" in error_of(capsys, *command)
    assert file_contents(tmp_path) == before
    assert "does not exist" in error_of(capsys, "report", tmp_path / "no", "--out", tmp_path)


def test_a_full_disk_names_the_file_and_the_same_command_completes_the_report(
    trained, tmp_path, capsys, monkeypatch
):
    command = ["report", trained("mdlm"), "--samples", 0, "--out", tmp_path]
    write = Path.write_bytes

    def full_at_the_page(path, content):
        if "index.html" not in path.name:
            return write(path, content)
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full_at_the_page)
        assert status_of(*command) != 0
    assert "index.html: No space left" in capsys.readouterr().err
    assert list(tmp_path.glob("*index.html*")) == []
    assert "verdict" in report(tmp_path, trained("ar"), "--samples", 0)[0]
