"""The commands as users type them, on one rank."""

import contextlib
import itertools
import json
import os
import pty
import shutil
import struct
import subprocess
import sys
from unittest.mock import Mock

import pytest

import data_pipeline
import pretrain
from pretrain.cli.main import main
from pretrain.formats.run_folder import RunFolder
from tests.ranks import free_port
from tests.support import BIN, ROOT, error_of, file_contents, output_of, small_flags

pytestmark = pytest.mark.slow

BUDGET = ["--flops", "3e8"]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory, packed):
    out = tmp_path_factory.mktemp("comparison")
    flags = small_flags(packed, {"loop.max": 3, "objective.kappa": 0.5})
    command = ["compare", *BUDGET, *flags, "--out", str(out)]
    result = subprocess.run([BIN / "pretrain", *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return out, command, result.stdout


@pytest.mark.parametrize("name", ["mdlm", "loopmdm", "mcdlm", "ar"])
def test_compared_runs_spend_one_budget_as_planned(comparison, name, capsys):
    folder = RunFolder(comparison[0] / name)
    summary, plan = (
        folder.summary(),
        output_of(capsys, "plan", "--recipe", folder.recipe_file, "--json"),
    )
    for key in ("parameters", "steps", "tokens", "flops", "budget_flops"):
        assert summary[key] == plan[key]
    one_more = ["--set", f"budget.steps={plan['steps'] + 1}", "--json"]
    longer = output_of(capsys, "plan", "--recipe", folder.recipe_file, *one_more)
    assert summary["flops"] == folder.metrics()[-1]["flops"] <= 3 * 10**8 < longer["flops"]
    assert list(summary["val_nll_by_loops"]) == (
        ["0", "1", "2", "3"] if name == "loopmdm" else ["1"]
    )
    assert f"{summary['val_nll']:.3f}" in comparison[2]


@pytest.mark.draws
def test_a_second_comparison_trains_nothing_and_reports_the_same(comparison, capsys):
    out, command, table = comparison
    before = file_contents(out, "*/**/*")
    assert main(command) == 0
    assert capsys.readouterr().out == table
    assert file_contents(out, "*/**/*") == before
    assert (out / "report/plots/nll.png").read_bytes().startswith(b"\x89PNG")


def test_steps_in_a_comparison_give_the_first_recipes_flops_to_all(tmp_path, packed):
    flags = small_flags(packed, {"budget.steps": 5})
    assert main(["compare", "--recipes", "loopmdm", "mdlm", *flags, "--out", str(tmp_path)]) == 0
    looped, plain = (RunFolder(tmp_path / name).summary() for name in ("loopmdm", "mdlm"))
    assert looped["steps"] == 5 < plain["steps"]
    assert plain["flops"] <= plain["budget_flops"] == looped["flops"]


def test_an_unfair_or_broken_comparison_trains_nothing(tmp_path, packed, capsys):
    (tmp_path / "reseeded.toml").write_text("seed = 3")
    for second, message in [
        (tmp_path / "reseeded.toml", "differ in seed"),
        ("mdlm", "share a folder"),
        ("lopmdm", "did you mean 'loopmdm'"),
    ]:
        flags = [*small_flags(packed), *BUDGET, "--out", tmp_path / "out"]
        assert message in error_of(capsys, "compare", "--recipes", "mdlm", second, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["loopmdm", "ar"])
def test_a_sample_follows_its_prompt_seed_and_index(comparison, name, capsys):
    command = ["sample", comparison[0] / name, "--prompt", "The [b]", "--json"]
    command += [] if name == "ar" else ["--steps", 4]
    three = output_of(capsys, *command, "--count", 3)
    assert all(sample["text"].startswith("The [b]") for sample in three)
    assert len({tuple(sample["ids"]) for sample in three}) == 3
    assert output_of(capsys, *command)[0]["ids"] == three[0]["ids"]
    assert output_of(capsys, *command, "--seed", 1)[0]["ids"] != three[0]["ids"]


def test_samples_carry_their_cost(comparison):
    model = pretrain.load(comparison[0] / "loopmdm/model")
    per_token = RunFolder(comparison[0] / "loopmdm").summary()["inference_flops_by_loops"]
    for loops, executions in ((None, 5), (1, 3)):
        (sample,) = model.generate(steps=2, loops=loops)
        assert (sample.network_calls, sample.layer_executions) == (2, 2 * executions)
        assert sample.flops == 2 * 16 * per_token[str(loops or 3)]


def test_bad_sampling_requests_are_refused(comparison, tmp_path, capsys):
    run = shutil.copytree(comparison[0] / "mdlm", tmp_path / "run")
    assert "no room" in error_of(capsys, "sample", run, "--prompt", "word " * 50)
    assert "without loops" in error_of(capsys, "sample", run, "--loops", 2)
    assert "at least 1" in error_of(capsys, "sample", run, "--steps", 0)
    assert "does not exist" in error_of(capsys, "sample", tmp_path / "absent")
    os.truncate(run / "model/model.safetensors", 999)
    assert "cannot load" in error_of(capsys, "sample", run)
    (run / "model/config.json").write_text('{"format_version": 99}')
    assert "model format version 99" in error_of(capsys, "sample", run)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--flops", "1000"], "under one step"),
        (["--flops", "1e21"], "over the limit"),
        (["--set", "batch.micro=3"], "cannot be shared"),
        (["--set", "model.vocab=50258"], "does not match the vocabulary"),
        (["--set", "batch.size=100000"], "too little data: the train split"),
        (["--set", "batch.size=1", "--set", "model.length=50000"], "the validation split"),
        (["--data", "/absent"], "a weight"),
        (["--ds_config", "/absent.json"], "does not exist"),
        (["--frobnicate"], "unrecognized"),
    ],
)
def test_bad_runs_are_refused_before_anything_is_written(tmp_path, packed, capsys, flags, message):
    assert message in error_of(
        capsys, "train", *small_flags(packed), *flags, "--out", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


def test_missing_data_is_refused(tmp_path, capsys):
    assert "needs --data" in error_of(capsys, "train", "--size", "170m")
    assert "has no manifest.json" in error_of(capsys, "train", "--data", tmp_path)


def test_a_folder_with_something_else_in_it_is_left_alone(comparison, packed, padded, capsys):
    run = comparison[0] / "mdlm"
    before = file_contents(run), file_contents(packed)
    command = ["train", "--recipe", run / "recipe.toml", "--out"]
    assert "optimizer.lr was 0.002, and is now 0.5" in error_of(
        capsys, *command, run, "--set", "optimizer.lr=0.5"
    )
    assert "the data was" in error_of(capsys, *command, run, "--data", padded)
    assert "not a run" in error_of(capsys, *command, packed)
    assert (file_contents(run), file_contents(packed)) == before


def test_a_config_that_deepspeed_rejects_leaves_the_folder_free(tmp_path, packed, capsys):
    config = tmp_path / "ds.json"
    config.write_text('{"zero_optimization": {"stage": 2, "overlap_com": true}}')
    command = ["train", *small_flags(packed, {"budget.steps": 2}), "--out", tmp_path / "run"]
    assert "overlap_com" in error_of(capsys, *command, "--ds_config", config)
    config.write_text("{}")
    assert main([*map(str, command), "--ds_config", str(config), "--set", "seed=1"]) == 0


def test_plan_shows_the_loops_that_will_run(capsys):
    late = ["--size", "170m", "--set", "loop.begin=0.25", "--set", "loop.counts=fixed"]
    assert main(["plan", "--recipe", "loopmdm", *late]) == 0
    assert (
        "2 of the layers, after the first 1; h = LayerNorm(mid(h) + h0); "
        "fixed counts with S_max = 12; from 25.00% of the budget on; gate\n"
    ) in capsys.readouterr().out
    assert main(["plan", "--recipe", "mdlm", *late]) == 0
    assert ["loops", "none"] in map(str.split, capsys.readouterr().out.splitlines())


def test_plan_says_what_it_assumes_and_keeps_json_alone_on_stdout(capsys):
    assert main(["plan", "--size", "1b", "--json"]) == 0
    printed = capsys.readouterr()
    plan = json.loads(printed.out)
    assert "50,258" in printed.err
    assert plan["gpu_hours"] == pytest.approx(1e21 / (0.4 * 989e12 * 3600), rel=1e-4)


def wandb_steps(run):
    """The steps in wandb's offline files, which are a sequence of framed protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    steps = []
    for path in sorted(run.glob("wandb/offline-run-*/run-*.wandb")):
        content, position, pending = path.read_bytes(), 7, b""
        while position + 7 <= len(content):
            if -position % 32768 in range(1, 7):
                position += -position % 32768
                continue
            size, kind = struct.unpack_from("<HB", content, position + 4)
            pending += content[position + 7 : position + 7 + size]
            position += 7 + size
            if kind in (1, 4):
                record, pending = Record.FromString(pending), b""
                steps += [record.history.step.num] * record.HasField("history")
    return steps


def test_wandb_without_a_login_logs_offline_and_repeats_no_step(
    tmp_path, packed, monkeypatch, capsys
):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    settings = {"budget.steps": 4, "checkpoint.every_steps": 2, "log.wandb": "online"}
    command = ["train", *small_flags(packed, settings), "--out", str(tmp_path / "run")]
    assert main(command) == 0
    assert "no login" in capsys.readouterr().err
    for lost in ("model", "checkpoints/step-00000004"):
        shutil.rmtree(tmp_path / "run" / lost)
    assert main(command) == 0
    assert wandb_steps(tmp_path / "run") == [1, 2, 3, 4]
    assert [line["step"] for line in RunFolder(tmp_path / "run").metrics()] == [1, 2, 3, 4]


def on_a_terminal(*command):
    """What the command shows on standard error, with no compiler or anything else on its PATH."""
    screen, terminal = pty.openpty()
    environment = os.environ | {"PATH": "", "TERM": "xterm", "LC_ALL": "C.UTF-8"}
    process = subprocess.Popen(command, stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as output, contextlib.suppress(OSError):
        while block := output.read(4096):
            shown += block
    assert process.wait() == 0, shown
    return shown.decode()


def test_a_bare_node_trains_and_a_terminal_gets_a_bar(tmp_path, packed):
    packages = ["datasets", "wandb", "gigatoken", "pandas"]
    absent = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    script = f"{absent}; from pretrain.cli.main import main; sys.exit(main())"
    flags = small_flags(packed, {"budget.steps": 3, "log.wandb": "offline"})
    shown = on_a_terminal(sys.executable, "-c", script, "train", *flags, "--out", tmp_path)
    assert "━" in shown
    assert "wandb did not start" in shown
    assert "░" in on_a_terminal(sys.executable, "-c", script, "sample", tmp_path, "--watch")


def test_a_mixture_trains_and_its_weights_belong_to_the_run(
    tmp_path, packed, prose, tokenizer, capsys
):
    (tmp_path / "other.txt").write_text(prose[::-1], "utf-8")
    data_pipeline.prepare([tmp_path / "other.txt"], tmp_path / "a=b", tokenizer, val_last=9)
    command = [
        "train",
        *small_flags(f"{packed}=3", {"budget.steps": 2}),
        "--out",
        str(tmp_path / "run"),
    ]
    assert main([*command, "--data", f"{tmp_path}/a=b=1"]) == 0
    assert RunFolder(tmp_path / "run").summary()["data"] == [str(packed), str(tmp_path / "a=b")]
    assert "the data was" in error_of(capsys, *command, "--data", f"{tmp_path}/a=b=2")


def test_the_deepspeed_launcher_learns_the_built_in_corpus_on_two_ranks(tmp_path):
    launcher = [BIN / "deepspeed", "--num_accelerators", "2", "--master_port", str(free_port())]
    entry = [ROOT / "pretrain/run.py", "--ds_config", ROOT / "ds_configs/zero2.json"]
    flags = [
        "--recipe",
        "ar",
        "--preset",
        "tuned",
        "--flops",
        "1e11",
        "--set",
        "validation.count=1",
    ]
    flags += ["--set=validation.rows=128"]
    result = subprocess.run(
        [*launcher, *entry, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    summary = RunFolder(tmp_path / "runs/ar-tiny-tuned").summary()
    assert (summary["status"], summary["ranks"]) == ("finished", 2)
    assert summary["val_nll"] < summary["unigram_nll"] - 0.3
    assert "\x1b" not in result.stderr


def test_requests_past_a_limit_are_refused_before_any_work(trained, tmp_path, capsys):
    run = trained("mdlm")
    assert "limit of 1,000,000" in error_of(capsys, "sample", run, "--count", 10**7)
    assert "limit of 1,000,000" in error_of(capsys, "eval", run, "generation", "--count", 10**7)
    assert "limit of 65,536" in error_of(capsys, "eval", run, "nll", "--draws", 10**7)
    assert "limit of 4,096" in error_of(capsys, "report", run, "--out", tmp_path, "--samples", 9999)
    assert "between 1e-6 and" in error_of(capsys, "sample", run, "--temperature", 1e-30)
    grid = f"[[grid]]\nseed = {[*range(100)]}\noptimizer.warmup_steps = {[*range(100)]}\n"
    (tmp_path / "sweep.toml").write_text(grid * 100)
    assert "1,000,000 points together" in error_of(capsys, "sweep", "plan", tmp_path / "sweep.toml")


def test_long_sampling_shows_its_progress(trained, monkeypatch, capsys):
    run, seconds = trained("mdlm"), itertools.count(step=4)
    monkeypatch.setattr("data_pipeline.console.time", Mock(monotonic=lambda: next(seconds)))
    assert main(["sample", str(run), "--count", "2"]) == 0
    assert "sample 0/2  step 3, on a batch of 2" in capsys.readouterr().err
