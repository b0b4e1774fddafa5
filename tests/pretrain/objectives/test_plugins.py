import sys

import pytest

import pretrain
from tests.support import ROOT, error_of, output_of, small_flags, status_of

pytestmark = pytest.mark.slow

FAULTY = """
from dataclasses import dataclass
import numpy as np
from pretrain.extend import *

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

class Unfinished(MaskedObjective):
    pass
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
    for recipe in (example / "capped.toml", "loopcdlm"):
        assert findings(capsys, recipe, packed) == (0, ["ok"] * 6)
    (tmp_path / "cheat.toml").write_text('objective.kind = "faulty:Cheat"')
    assert findings(capsys, tmp_path / "cheat.toml", packed) == (
        2,
        ["FAIL", "FAIL", "ok", "ok", "FAIL", "ok"],
    )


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
