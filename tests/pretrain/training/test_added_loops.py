"""Which loop a run gets from its recipe, from a stored one, or from the weights it starts with."""

import shutil

import pytest
import torch

import pretrain
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.precedence import shipped_names
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.stored import to_toml
from tests.support import ROOT, error_of, output_of, small_flags, small_plan, status_of

IDS = torch.arange(16)[None]


def rule_of(recipe, *assignments):
    loop = resolve(RunFlags(str(recipe), assignments=assignments))[0].loop
    return loop.add_input, loop.norm


def test_whatever_loops_has_the_addition_and_the_norm_and_no_baseline_has():
    own = {"loopmdm-plain": False, "mdlm-norm": True}
    for name in shipped_names("recipe"):
        has_both = own.get(name, resolve(RunFlags(name))[0].loop.max > 1)
        assert rule_of(name) == (has_both, has_both), name
    assert rule_of("mdlm", "loop.max=4") == (True, True)
    assert rule_of("loopmdm", "loop.max=1") == rule_of("loopmdm", "loop.injection=true")
    assert rule_of("loopmdm", "loop.max=1") == (False, False)


def test_the_control_has_its_norm_where_the_loop_would_be():
    control, looped = (resolve(RunFlags(name, "170m"))[0].loop for name in ("mdlm-norm", "loopmdm"))
    assert control.model_copy(update={"max": 12}).model_dump() == looped.model_dump()


def test_a_stored_recipe_keeps_its_rule_unless_loops_are_added_to_it(tmp_path):
    for version in ("v1", "v1-0.2.0", "v2-0.3.0"):
        assert rule_of(ROOT / "tests/fixtures" / version / "run/recipe.toml") == (False, False)
    for name, expected in (("mdlm", True), ("loopmdm-plain", False), ("loopmdm", True)):
        (file := tmp_path / "recipe.toml").write_text(to_toml(resolve(RunFlags(name))[0]))
        assert rule_of(file, "loop.max=6") == (expected, expected)


def test_loops_that_would_begin_after_the_last_step_are_refused(packed):
    late = {"budget.steps": 10, "loop.counts": "fixed"}
    plan, _ = small_plan("loopmdm", packed, late | {"loop.begin": 0.9})
    assert [step.loops for step in plan.steps()] == [1] * 9 + [4]
    with pytest.raises(pretrain.UserError, match="none of the 10 steps would loop"):
        small_plan("loopmdm", packed, late | {"loop.begin": 0.91})
    # Here a step would begin in time, but the budget cannot pay for its loops.
    flops = plan.last.flops - 1
    with pytest.raises(pretrain.UserError, match="would loop"):
        small_plan(
            "loopmdm", packed, {"budget.flops": flops, "loop.counts": "fixed", "loop.begin": 0.8}
        )


def idle_run(parent, start, packed, out, *flags):
    """Two more steps at a rate that moves no weight."""
    settings = {start: str(parent), "optimizer.lr": 1e-30, "validation.count": 1}
    settings["budget.steps"] = 2 + (start == "continue_from") * RunFolder(parent).summary()["steps"]
    return ["train", *small_flags(packed, settings), "--out", out, *flags]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "flags"),
    [
        ("init_from", ["--recipe=loopmdm"]),
        ("continue_from", ["--recipe=loopmdm"]),
        ("continue_from", ["--set=loop.max=4"]),
    ],
)
def test_loops_that_are_added_to_a_model_begin_without_a_jump(
    trained, packed, tmp_path, start, flags
):
    plain = trained("mdlm")
    command = idle_run(plain, start, packed, tmp_path / "looped", *flags)
    assert status_of(*command) == 0
    assert status_of(*idle_run(plain, start, packed, tmp_path / "plain", "--recipe=mdlm")) == 0
    looped, control = (RunFolder(tmp_path / name) for name in ("looped", "plain"))
    assert max(line["loops"] for line in looped.metrics()) > 1
    for key in ("loss", "val_nll"):
        assert looped.metrics()[-1][key] == pytest.approx(control.metrics()[-1][key], rel=1e-6)
    weights = pretrain.load(looped.path).network.weights()
    assert torch.equal(weights["loop_norm.weight"], torch.ones(16))
    # The same command finds its own run.
    assert status_of(*command) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent", "recipe", "loops"), [("loopmdm-plain", "loopcdlm", 4), ("loopmdm", "mdlm", 1)]
)
def test_looped_weights_keep_their_own_network(trained, packed, tmp_path, parent, recipe, loops):
    source = shutil.copytree(trained(parent), tmp_path / "source")
    expected = pretrain.load(source).logits(IDS, loops=loops)
    command = idle_run(source, "init_from", packed, tmp_path / "run", f"--recipe={recipe}")
    assert status_of(*command) == 0
    torch.testing.assert_close(pretrain.load(tmp_path / "run").logits(IDS), expected)
    shutil.rmtree(source)
    assert status_of(*command) == 0


@pytest.mark.slow
@pytest.mark.parametrize("start", ["init_from", "continue_from"])
@pytest.mark.parametrize("change", ["loop.norm=false", "loop.add_input=false", "loop.start=0"])
def test_another_loop_for_trained_weights_is_refused(trained, packed, capsys, start, change):
    flags = ["plan", "--data", packed, f"--set={start}={trained('loopmdm')}", "--flops=1e10"]
    assert output_of(capsys, *flags, "--json")["loop"]["norm"]
    assert change.partition("=")[0] in error_of(capsys, *flags, "--set", change)


@pytest.mark.slow
def test_a_plan_shows_the_loop_that_the_run_will_have(trained, packed, capsys):
    def loop_after(recipe):
        flags = ["--data", packed, "--set", f"init_from={trained(recipe)}", "--json"]
        return output_of(capsys, "plan", "--recipe", "loopmdm", *flags)["loop"]

    assert loop_after("mdlm")["gate"]
    assert not loop_after("loopmdm-plain")["norm"]
