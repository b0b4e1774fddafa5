"""The shipped templates, unedited, on real Slurm."""

import json
import os
import pty
import re
import shutil
import subprocess
from contextlib import suppress

import pytest

from data_pipeline.manifest import read_manifest
from pretrain.formats.run_folder import RunFolder
from tests.ranks import exit_codes, start_ranks
from tests.support import ROOT, SMALL, assignments, small_flags, wait_until

pytestmark = pytest.mark.slow

TWO_NODES = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1"]
ONE_GPU = ["--nodes=1", "--ntasks-per-node=1", "--gpus-per-node=1"]
# The cluster's GPUs are fake.
ON_CPU = {"engine.device": "cpu"}
# What a shell inside another job, a task of an array, would pass on.
INHERITED = {
    "SLURM_MEM_PER_NODE": "1000",
    "SLURM_NTASKS": "7",
    "SLURM_GPUS": "64",
    "SLURM_GRES": "gpu:64",
    "SLURM_CPU_BIND": "quiet,mask_cpu:0xF0000",
    "SLURM_ARRAY_JOB_ID": "99999",
    "SLURM_ARRAY_TASK_ID": "3",
}


def submit(cluster, log, options, template, *arguments, **variables):
    command = ["sbatch", "--parsable", f"--output={log}", *options, f"slurm/{template}", *arguments]
    return cluster.run(*command, **variables)


def last_step(run):
    return max((line["step"] for line in run.metrics()), default=0)


@pytest.mark.parametrize("template", sorted((ROOT / "slurm").glob("*_*.sh")), ids=lambda p: p.name)
def test_slurm_accepts_each_training_template_and_it_asks_for_its_sizes_gpus(cluster, template):
    from pretrain.recipe.resolve import RunFlags, resolve

    cluster.run("sbatch", "--test-only", "--nodes=2", template)
    text = template.read_text()
    recipe, _ = resolve(RunFlags(*re.search(r"--recipe (\S+) --size (\S+)", text).groups()))
    assert 8 * int(re.search(r"--nodes=(\d+)", text)[1]) == recipe.engine.gpus


PRIVATE_NODES = """#!/bin/sh
[ "$1 $2" = "show node" ] && exit 1
exec {real} "$@"
"""


def test_a_job_is_preempted_and_ends_bit_identical(cluster, tmp_path, packed):
    place = tmp_path / """it's a "path" $HOME"""
    place.mkdir()
    (place / "data").symlink_to(packed)
    flags = [
        "--size",
        "tiny",
        *small_flags(place / "data", {"budget.steps": 40, "model.dropout": 0.1} | ON_CPU),
    ]
    run, log = RunFolder(place / "run"), tmp_path / "log"
    # As under PrivateData=nodes.
    (private := tmp_path / "scontrol").write_text(
        PRIVATE_NODES.format(real=shutil.which("scontrol"))
    )
    private.chmod(0o755)
    variables = INHERITED | {"DLM_DATA": "/unused"}
    variables["PATH"] = f"{tmp_path}:{cluster.environment['PATH']}"
    job = submit(cluster, log, TWO_NODES, "loopmdm_1b.sh", *flags, "--out", run.path, **variables)
    wait_until(lambda: last_step(run) >= 5)
    cluster.run("scancel", "--signal=USR1", job)
    ended = cluster.wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), log.read_text()
    assert "stopped by SIGUSR1" in log.read_text()
    assert (run.summary()["ranks"], [line["step"] for line in run.metrics()]) == (
        2,
        [*range(1, 41)],
    )

    assert (run.summary()["zero_stage"], run.summary()["micro_batch"]) == (1, 4)

    whole = tmp_path / "whole"
    flags += ["--preset", "tuned", "--ds_config", "zero1"]
    assert exit_codes(start_ranks(2, "-m", "pretrain", "train", *flags, "--out", whole)) == [0, 0]
    weights = "model/model.safetensors"
    assert (run.path / weights).read_bytes() == (whole / weights).read_bytes()

    log, task = tmp_path / "eval", [run.path, "nll", "--device", "cpu", "--batch", 1, "--draws", 8]
    job = submit(cluster, log, TWO_NODES, "eval.sh", *task)
    wait_until(lambda: log.exists() and "evaluating nll" in log.read_text())
    cluster.run("scancel", "--signal=USR1", job)
    ended = cluster.wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), log.read_text()
    assert "were done before" in log.read_text()
    (result,) = (json.loads(path.read_text()) for path in run.evaluations.iterdir())
    assert result["nll"] == pytest.approx(run.summary()["val_nll"], rel=0.05)


BUSY_SCONTROL = """#!/bin/sh
case $1 in --oneliner | requeue) mkdir "$0$1" 2>/dev/null && exit 1 ;; esac
exec {real} "$@"
"""


def test_term_requeues_past_a_busy_controller_and_a_cancelled_job_stays_so(
    cluster, tmp_path, packed
):
    (busy := tmp_path / "scontrol").write_text(BUSY_SCONTROL.format(real=shutil.which("scontrol")))
    busy.chmod(0o755)
    flags = ["--size", "tiny", *small_flags(packed, {"budget.steps": 100_000} | ON_CPU)[2:]]
    variables = {"DLM_DATA": str(packed), "DLM_RUNS": str(tmp_path)}
    variables["PATH"] = f"{tmp_path}:{cluster.environment['PATH']}"
    job = submit(cluster, tmp_path / "log", TWO_NODES, "cdlm_1b.sh", *flags, **variables)
    run = RunFolder(tmp_path / "mcdlm-tiny-tuned")
    wait_until(lambda: last_step(run) >= 5)
    cluster.run("scancel", "--batch", "--signal=TERM", job)
    wait_until(lambda: run.summary()["status"] == "stopped")
    saved = run.summary()["steps"]
    wait_until(lambda: cluster.hurried(job) and last_step(run) > saved, pause=0.5)
    assert len(list(tmp_path.glob("scontrol?*"))) == 2
    cluster.run("scancel", job)
    ended = cluster.wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "1")
    summary = run.summary()
    assert (summary["status"], summary["steps"]) == ("stopped", last_step(run)), (
        tmp_path / "log"
    ).read_text()
    assert summary["data"] == [str(packed)]


def test_a_mistake_is_not_requeued_and_a_crash_only_twice(cluster, tmp_path, packed):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'train' in sys.argv: os._exit(9)"
    )
    flags = ["--size", "tiny", *small_flags(packed)]
    crash = submit(
        cluster,
        tmp_path / "b",
        ONE_GPU,
        "mdlm_1b.sh",
        *flags,
        "--out",
        tmp_path / "y",
        PYTHONPATH=str(tmp_path),
    )
    no_gpu = submit(
        cluster,
        tmp_path / "c",
        TWO_NODES,
        "mdlm_1b.sh",
        *flags,
        "--flops=1e9",
        "--out",
        tmp_path / "z",
    )
    for job, restarts in ((crash, "2"), (no_gpu, "0")):
        ended = cluster.wait_for_end(job)
        assert (ended["JobState"], ended["Restarts"]) == ("FAILED", restarts)
    assert (tmp_path / "c").read_text().count("torch sees no GPU") == 1
    assert "3 attempts in a row" in (tmp_path / "b").read_text()


def test_an_interactive_shell_is_one_rank_and_its_own_srun_starts_several(cluster, tmp_path):
    (tmp_path / "place.py").write_text(
        "from data_pipeline.console import show_messages\n"
        "from pretrain.training.launching.launch import find_place\n"
        "show_messages()\n"
        "print(f'world={find_place().world}')"
    )
    place = f"python {tmp_path / 'place.py'}"
    typed = f"unset RANK WORLD_SIZE; {place}; {place} < /dev/null; srun --overlap {place}; exit\n"
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(
        ["srun", "--ntasks-per-node=3", "--nodes=1", "--pty", "bash", "--norc"],
        env=cluster.environment,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    )
    os.close(theirs)
    shown = ""
    with suppress(OSError), open(ours, "r+b", buffering=0) as terminal:
        shown += terminal.read(4096).decode()
        terminal.write(typed.encode())
        while text := terminal.read(4096):
            shown += text.decode()
    assert shell.wait(60) == 0, shown
    assert re.findall(r"world=(\d)", shown) == ["1", "1", "3", "3", "3"], shown
    assert shown.count("runs as one rank") == 2


def test_an_array_prepares_the_same_shards(cluster, tmp_path, book, tokenizer, packed):
    flags = [book, "--out", tmp_path / "out", "--tokenizer", tokenizer, "--task-bytes", 50_000]
    submit(cluster, tmp_path / "log-%a", ["--array=1-3", "--cpus-per-task=1"], "prepare.sh", *flags)
    cluster.wait_until_idle()
    assert read_manifest(tmp_path / "out") == read_manifest(packed)


def test_a_sweep_goes_through_sbatch_to_a_fit_and_resubmits_only_what_is_missing(
    cluster, tmp_path, packed
):
    file = tmp_path / "my sweep.toml"
    settings = "\n".join(
        assignments({k: v for k, v in SMALL.items() if k != "model.width"} | ON_CPU)
    )
    # The method is a plug-in, which the jobs find on the submitter's path.
    settings += '\nobjective.kind = "capped_mdlm.objective:Capped"'
    path = f"{ROOT}:{ROOT / 'examples/capped-mdlm'}"
    grid = 'recipe = "mdlm"\nflops = 3e8\nmodel.width = '
    text = f'out = "it\'s here"\ndata = "{packed}"\n[set]\n{settings}\n[grid]\n{grid}'

    def sweep(*arguments):
        return cluster.run("pretrain", "sweep", *arguments, file, cwd=tmp_path, PYTHONPATH=path)

    file.write_text(text + "[8, 16]")
    assert "2 of 2 points submitted" in sweep("submit", "--sbatch=--hold", "--sbatch=--gres=gpu:2")
    file.write_text(text + "[8, 16, 32]")
    assert [p["status"] for p in json.loads(sweep("status", "--json"))] == [
        "queued",
        "queued",
        "missing",
    ]
    held = cluster.run("squeue", "--noheader", "--array", "--format=%i").split()
    cluster.run("scancel", held[0])
    cluster.run("scontrol", "release", held[1])
    assert "2 of 3 points submitted" in sweep("submit")
    cluster.wait_until_idle()
    assert "0 of 3 points submitted" in sweep("submit")
    # Runs this short are no better than the unigram model, and the fit would leave them out.
    for summary in (tmp_path / "it's here").glob("*/summary.json"):
        summary.write_text(json.dumps(json.loads(summary.read_text()) | {"unigram_nll": 99}))
    (curve,) = json.loads(sweep("fit", "--json"))["methods"]["mdlm"]["curves"]
    assert len(set(curve["parameters"])) == 3
    assert (tmp_path / "it's here/fit.png").exists()


def test_a_branch_waits_in_the_queue_for_its_trunk(cluster, tmp_path, packed):
    settings = "\n".join(assignments(SMALL | ON_CPU))
    (file := tmp_path / "sweep.toml").write_text(
        f'out = "out"\ndata = "{packed}"\nshare_trunk = true\n[set]\n{settings}\n'
        "[grid]\nflops = [1e8, 2e8]"
    )
    cluster.run("pretrain", "sweep", "submit", file, cwd=tmp_path)
    cluster.wait_until_idle()
    branch, trunk = map(RunFolder, sorted(tmp_path.glob("out/loopmdm*")))
    assert branch.finished
    assert branch.summary()["parent"]["checkpoint"].startswith(str(trunk.checkpoints))
