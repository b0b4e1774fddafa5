import shutil

import pyarrow as pa
import pytest

from tests.data_pipeline.test_sources import parquet, saved
from tests.support import error_of, output_of, status_of, write_harness_tasks

pytestmark = pytest.mark.slow


def test_what_was_prefetched_is_evaluated_once_its_source_is_gone(
    trained, tokenizer, prose, tmp_path, monkeypatch, capsys
):
    """Folders under the repositories' names stand in for the hub."""
    monkeypatch.setenv("DLM_PRETRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "fancyzhx/ag_news/test.parquet", parquet(pa.table({"text": [prose[500:0:-1]]})))
    sums = pa.table({"question": ["1+2"], "answer": ["#### 3"]})
    saved(tmp_path, "fancyzhx/sums/train.parquet", parquet(sums))
    corpora, questions = ["--corpora", "ag-news"], ["--questions", "hf:fancyzhx/sums"]
    flags = [*corpora, *questions]
    harness = write_harness_tasks(tmp_path, questions=2)
    tasks = ["zero-shot", "gsm8k", "downstream", "nll"]
    assert status_of("prefetch", *tasks, "--tokenizer", tokenizer, *flags, *harness) == 0
    assert "the task written loads" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "fancyzhx")

    run = shutil.copytree(trained("mdlm"), tmp_path / "run")
    (result,) = output_of(capsys, "eval", run, "zero-shot", *corpora, "--json")["results"]
    assert result["data"] == "ag-news"
    assert status_of("prefetch", "gsm8k", "--tokenizer", run, *questions) == 0
    assert "has 1 questions" in capsys.readouterr().out
    assert "did you mean 'ptb'" in error_of(capsys, "eval", run, "zero-shot", "--corpora", "ptbb")
