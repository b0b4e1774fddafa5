import re
import sys
from contextlib import nullcontext

import pytest

import pretrain
from pretrain.formats.run_folder import RunFolder
from pretrain.objectives import objective_class
from pretrain.objectives.stand_ins import plugin_facts
from pretrain.training.plugin_checks import check_hidden_tokens, check_known_values
from tests.pretrain.report.pages import report, tables_in
from tests.pretrain.training.scenarios import as_released
from tests.support import ROOT, error_of, output_of, small_flags, status_of

pytestmark = pytest.mark.slow

FAULTY = """
from dataclasses import dataclass
import numpy as np
import torch
from pretrain.extend import *

PROBE = torch.nn.Linear(3, 2)

def plain(batch, mask, t):
    return masked_inputs(batch, mask, t), Scored.of(mask, 1 / t, batch.x0)

class OwnBound(MaskedObjective):
    scale: float = 2.0

    def example(self, batch, draws, moment):
        return TokenPrediction(*plain(batch, *masked_at_random_times(batch, draws)))

    def likelihood_example(self, batch, draws):
        usual = super().likelihood_example(batch, draws)
        usual.scored.weights.mul_(self.scale)
        return usual

@dataclass(frozen=True)
class Twice(TokenPrediction):
    def loss(self, online, target=None):
        online.states(self.inputs, self.scored.positions)
        return super().loss(online)

class Cheat(MaskedObjective):
    def example(self, batch, draws, moment):
        t = np.random.uniform(0.2, 1, len(batch.x0))
        mask = batch.corruptible & (np.random.random(batch.x0.shape) < t[:, None])
        return Twice(*plain(batch, mask, t))

@dataclass(frozen=True)
class Probed(TokenPrediction):
    def loss(self, online, target=None):
        usual = super().loss(online)
        return usual._replace(total=usual.total + 0 * PROBE.weight.sum())

class OwnLayer(MaskedObjective):
    def example(self, batch, draws, moment):
        return Probed(*plain(batch, *masked_at_random_times(batch, draws)))

class Unfinished(MaskedObjective):
    pass

class OwnTimes(MaskedObjective):
    def example(self, batch, draws, moment):
        t = 0.01 + 0.99 * draws.stratified("time")
        mask = batch.corruptible & (draws.per_position("noise", batch.length) < t[:, None])
        return TokenPrediction(*plain(batch, mask, t))

class Flawed(OwnTimes):
    flaw: str = "none"

    def likelihood_example(self, batch, draws):
        if self.flaw == "skewed times":
            draws = self.model_copy(update={"times": "bell"}).training_draws(draws)
        mask, t = masked_at_random_times(batch, draws)
        weights = np.ones_like(t) if self.flaw == "no weights" else 1 / t
        hidden = mask.copy()
        if self.flaw == "one token shows":
            hidden[:, -1] = False
        return TokenPrediction(masked_inputs(batch, hidden, t), Scored.of(mask, weights, batch.x0))

class Unshifted(Autoregressive):
    def likelihood_example(self, batch, draws):
        scored = Scored.of(batch.corruptible, np.ones(len(batch.x0)), batch.x0)
        return TokenPrediction(Inputs.of(batch.x0, batch.attended), scored)

class OwnUniformBound(UniformObjective):
    scale: float = 1.0

    def example(self, batch, draws, moment):
        return self.bound_at(batch, draws, self.draw_times(draws))

    def bound_at(self, batch, draws, t):
        usual = super().bound_at(batch, draws, t)
        usual.scored.weights.mul_(self.scale)
        return usual

class Misshapen(MaskedObjective):
    part: str

    def example(self, batch, draws, moment):
        mask, t = masked_at_random_times(batch, draws)
        inputs = masked_inputs(batch, mask.T if self.part == "inputs" else mask, t)
        weights = mask.T / t if self.part == "weights" else 1 / t
        return TokenPrediction(inputs, Scored.of(mask, weights, batch.x0))
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("faulty", None)


def findings(capsys, recipe, data):
    capsys.readouterr()
    status = status_of("check-recipe", recipe, "--data", data)
    return status, [line.split()[0] for line in capsys.readouterr().out.splitlines()]


def test_the_checks_pass_sound_methods_and_catch_a_cheat(
    faulty, tmp_path, packed, monkeypatch, capsys
):
    example = ROOT / "examples/capped-mdlm"
    monkeypatch.syspath_prepend(example)
    for recipe in (example / "focal.toml", "loopcdlm"):
        assert findings(capsys, recipe, packed) == (0, ["ok"] * 8)
    (tmp_path / "cheat.toml").write_text('objective.kind = "faulty:Cheat"')
    assert findings(capsys, tmp_path / "cheat.toml", packed) == (
        2,
        ["FAIL", "ok", "FAIL", "ok", "ok", "FAIL", "ok", "ok"],
    )


def test_a_weight_that_the_run_does_not_own_is_refused(faulty, tmp_path, packed, capsys):
    (recipe := tmp_path / "own.toml").write_text('objective.kind = "faulty:OwnLayer"')
    status, found = findings(capsys, recipe, packed)
    assert (status, found[:3]) == (2, ["ok", "FAIL", "ok"])
    flags = [*small_flags(packed, {"budget.steps": 2}), "--out", tmp_path / "run"]
    assert "shape [2, 3] that is not" in error_of(capsys, "train", "--recipe", recipe, *flags)


def test_a_stored_name_is_imported_only_on_trust(faulty, tmp_path, packed, capsys):
    run = tmp_path / "run"
    flags = small_flags(packed, {"budget.steps": 2, "objective.kind": "faulty:OwnBound"})
    for _ in range(2):
        assert status_of("train", *flags, "--out", run) == 0
    del sys.modules["faulty"]
    assert len(pretrain.load(run).generate(steps=2)) == 1
    assert status_of("report", run, "--out", tmp_path / "page") == 0
    assert status_of("export", run, "--out", tmp_path / "hf") == 0
    assert status_of("import", tmp_path / "hf", "--out", tmp_path / "back") == 0
    assert status_of("plan", *small_flags(packed, {"init_from": str(run), "budget.steps": 1})) == 0
    assert "--trust-code" in error_of(capsys, "eval", run, "nll")
    assert "would import faulty" in error_of(capsys, "plan", "--set", f"continue_from={run}")
    stored = (run / "recipe.toml").read_text()
    (run / "recipe.toml").write_text(f'extends = "ar"\n{stored}')
    assert "extends another" in error_of(capsys, "plan", "--set", f"continue_from={run}")
    (run / "recipe.toml").write_text(stored)
    assert "faulty" not in sys.modules
    result = output_of(capsys, "eval", run, "nll", "--count", 8, "--trust-code", "--json")
    # Twice the NLL of a model that is still nearly uniform over 301 tokens.
    assert result["nll"] == pytest.approx(2 * 5.7, rel=0.05)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("absent.module:X", "cannot import absent.module:X"),
        ("faulty:plain", "is not an objective"),
        ("faulty:Unfinished", "must define example"),
    ],
)
def test_a_wrong_name_is_explained(faulty, capsys, kind, message):
    assert message in error_of(capsys, "plan", "--set", f"objective.kind={kind}")


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Flawed", {}, None),
        ("OwnBound", {"scale": 1}, None),
        ("OwnUniformBound", {}, None),
        ("OwnBound", {"scale": 0.9}, "ignores its input"),
        ("OwnBound", {"scale": 1.1}, "ignores its input"),
        ("OwnUniformBound", {"scale": 0.9}, "ignores its input"),
        ("Flawed", {"flaw": "no weights"}, "ignores its input"),
        ("Flawed", {"flaw": "skewed times"}, "the exact predictor"),
        ("Flawed", {"flaw": "one token shows"}, "see tokens that it scores"),
        ("Unshifted", {}, "see tokens that it scores"),
    ],
)
def test_a_likelihood_must_have_the_known_values_and_hide_its_tokens(
    faulty, kind, settings, message
):
    objective = objective_class(f"faulty:{kind}")(kind=f"faulty:{kind}", **settings)
    assert plugin_facts(objective).has_own_likelihood
    with pytest.raises(pretrain.UserError, match=message) if message else nullcontext():
        check_hidden_tokens(objective)
        check_known_values(objective)


@pytest.mark.parametrize(
    ("part", "message"),
    [("weights", r"the weights the shape \[29, 4\]"), ("inputs", r"at line \d+ of .*faulty.py")],
)
def test_wrong_shapes_get_a_message(faulty, tmp_path, packed, capsys, part, message):
    file = tmp_path / "recipe.toml"
    file.write_text(f'objective = {{ kind = "faulty:Misshapen", part = "{part}" }}')
    assert status_of("check-recipe", file, "--data", packed) == 2
    assert re.match(f"FAIL FLOPs.*{message}", capsys.readouterr().out)


def test_the_verdict_gives_a_plugin_equal_terms_or_says_how_it_differs(
    faulty, tmp_path, packed, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "examples/capped-mdlm")
    objectives = {
        "uncapped": 'kind = "capped_mdlm.objective:Capped"\ncap = 1e9',
        "honest": 'kind = "faulty:Flawed"',
        "cheat": 'kind = "faulty:Flawed"\nflaw = "no weights"',
    }
    for name, keys in objectives.items():
        (tmp_path / f"{name}.toml").write_text(f"[objective]\n{keys}")
    recipes = ["mdlm", *(tmp_path / f"{name}.toml" for name in objectives)]
    flags = [*small_flags(packed, {"budget.flops": 1.5e8}), "--preset", "tuned"]
    assert status_of("compare", "--recipes", *recipes, *flags, "--out", tmp_path / "runs") == 0
    tables = tables_in(tmp_path / "runs/report")
    rows = {row["method"]: row for row in tables["verdict"]}
    assert rows["uncapped"]["val NLL"] == rows["mdlm"]["val NLL"]
    assert {name: row["likelihood"] for name, row in rows.items()} == {
        "mdlm": "",
        "uncapped": "",
        "honest": "its own",
    }
    warnings = {row["warning"]: row["why"] for row in tables["warnings"]}
    assert "its own for honest" in warnings["Unequal tuning"]
    assert "A wrong likelihood" in [row["warning"] for row in tables["warnings.2"]]

    # As a release stored it, when a plug-in had no training times.
    run = RunFolder(tmp_path / "runs/uncapped")
    as_released(run, "0.2.0")
    run.recipe_file.write_text(re.sub(r"times = \[[^]]*\]", "", run.recipe_file.read_text()))
    assert status_of("train", "--recipe", run.recipe_file, "--out", run.path) == 0
    tables, _ = report(tmp_path / "page", tmp_path / "runs/mdlm", run.path, "--samples", 0)
    assert "uniform for uncapped" in tables["warnings"][0]["why"]
