"""The manual's figures for the studies of loops are those of the runs that are stored beside it."""

import shutil

import pytest

from tests.pretrain.report.pages import tables_in
from tests.support import ROOT, status_of

pytestmark = pytest.mark.slow

RESULTS = (ROOT / "docs/results.md").read_text()


@pytest.fixture
def tables_of(tmp_path):
    def report(sweep):
        shutil.unpack_archive(ROOT / f"docs/studies/{sweep}.tar.xz", tmp_path)
        out = tmp_path / sweep
        assert status_of("sweep", "report", sweep, "--out", out, "--samples", 0) == 0
        return tables_in(out / "report")

    return report


def test_the_gaps_on_text(tables_of):
    rows = tables_of("study-loops-12")["gaps-by-budget"]
    assert len(rows) == 3
    for row in rows:
        for budget in ("2e+12 FLOPs", "6e+12 FLOPs", "1.6e+13 FLOPs"):
            gap, high = float(row[budget]), float(row[f"{budget} high"])
            assert f"{gap:+.3f} ± {high - gap:.3f}" in RESULTS


@pytest.mark.parametrize(("task", "column"), [("chains", "accuracy"), ("sudoku", "solved")])
def test_the_shares_that_are_right(tables_of, task, column):
    rows = tables_of(f"study-{task}")[task]
    assert len(rows) == 6
    for row in rows:
        share, error = (100 * float(row[key]) for key in (column, f"{column} stderr"))
        assert f"{share:.1f} ± {error:.1f}" in RESULTS
