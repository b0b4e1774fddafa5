import pytest

import pretrain
from pretrain.formats.run_folder import RunFolder
from tests.pretrain.training.scenarios import assert_same_training
from tests.support import SMALL, assignments, error_of, output_of, status_of

SETTINGS = "\n".join(assignments(SMALL | {"optimizer.warmup_steps": 1, "optimizer.decay": 0.25}))


def write(file, data, budgets, share="true"):
    file.write_text(
        f'out = "{file.stem}"\ndata = "{data}"\nshare_trunk = {share}\n'
        f"[set]\n{SETTINGS}\n[grid]\nflops = {budgets}"
    )
    return file


@pytest.mark.slow
def test_branches_are_the_separate_runs_for_less_and_the_grid_can_grow(tmp_path, packed, capsys):
    shared = write(tmp_path / "shared.toml", packed, [1e8, 2e8, 3e8])
    apart = write(tmp_path / "apart.toml", packed, [1e8, 2e8, 3e8], share="false")
    costs, full = (output_of(capsys, "sweep", "plan", file, "--json") for file in (shared, apart))
    assert costs["flops"] + costs["flops_saved"] == full["flops"]
    assert 0.75 * 3e8 <= costs["flops_saved"] < 3e8
    for file in (shared, apart):
        assert status_of("sweep", "submit", "--local", file) == 0
    runs = [RunFolder(path) for path in sorted(tmp_path.glob("shared/loopmdm*"))]
    for run in runs:
        assert_same_training(RunFolder(tmp_path / "apart" / run.path.name), run)
    assert sum(run.summary()["parent"]["flops"] for run in runs[:2]) == costs["flops_saved"]

    # The finished trunk has no checkpoint for 1.5e8, but the new largest budget has.
    write(shared, packed, [1e8, 1.5e8, 2e8, 3e8, 4e8])
    assert status_of("sweep", "submit", "--local", shared) == 0
    parent = RunFolder(tmp_path / "shared/loopmdm,flops=1.5e08").summary()["parent"]
    assert "flops=4e08" in parent["checkpoint"]


def test_only_runs_that_a_trunk_would_not_change_share_one(tmp_path, packed, capsys):
    file = write(tmp_path / "sweep.toml", packed, [1e8, 1e10])

    def saved(*pairs):
        flags = [f"--set={pair}" for pair in pairs]
        return output_of(capsys, "sweep", "plan", file, *flags, "--json")["flops_saved"]

    assert saved("recipe=mcdlm") > 0
    assert saved("recipe=mcdlm-ppl") == saved("optimizer.warmup=0.02") == 0
    assert "needs optimizer.schedule" in error_of(
        capsys, "sweep", "plan", file, "--set", "optimizer.schedule=cosine"
    )


@pytest.mark.slow
def test_late_loops_leave_the_plain_trunk_without_a_jump_as_they_would_alone(
    tmp_path, packed, capsys
):
    grid = '[1e8, 2e8]\nrecipe = ["loopmdm", "mdlm"]\nloop.begin = [0.5]\nloop.counts = ["fixed"]'
    for name, share in (("shared", "true"), ("apart", "false")):
        file = write(tmp_path / f"{name}.toml", packed, grid, share)
        assert status_of("sweep", "submit", "--local", file) == 0
    trunk = RunFolder(next(tmp_path.glob("shared/mdlm*2e08*")))
    runs = [RunFolder(path) for path in sorted(tmp_path.glob("shared/loopmdm*"))]
    for run in runs:
        parent, alone = run.summary()["parent"], RunFolder(tmp_path / "apart" / run.path.name)
        assert (trunk.path.name in parent["checkpoint"], parent["changed_keys"]) == (True, [])
        for key in ("loops", "flops", "loss"):
            ours, theirs = ([line[key] for line in each.metrics()] for each in (run, alone))
            assert ours == pytest.approx(theirs, rel=1e-5)
        first = next(line for line in run.metrics() if line["loops"] > 1)
        assert first["step"] == parent["step"] + 1
        assert first["loss"] == pytest.approx(trunk.metrics()[parent["step"]]["loss"], rel=1e-6)
        assert pretrain.load(run.path).network.weights()["loop_gate"].abs().min() > 0
    assert len(runs) == 2

    longer = ["--set", f"continue_from={runs[0].path}", "--flops=4e8", "--out", tmp_path / "longer"]
    assert status_of("train", *longer, "--set", "validation.count=1") == 0
    added = RunFolder(tmp_path / "longer").metrics()[runs[0].summary()["steps"] :]
    assert {line["loops"] for line in added} == {4}

    for start in ("continue_from", "init_from"):
        flags = [f"--set={start}={runs[0].path}", "--set=loop.gate=false", "--flops=3e8"]
        assert "loop.gate" in error_of(capsys, "plan", "--data", packed, *flags)
