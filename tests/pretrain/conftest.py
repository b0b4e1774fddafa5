from functools import cache
from unittest import mock

import pytest

from tests.support import small_flags, status_of


@pytest.fixture(scope="session")
def trained(tmp_path_factory, packed, data_for):
    """A short finished run of a recipe, made once."""
    runs = {}

    def run(recipe, data=None, **settings):
        data, key = data or data_for(recipe, packed), (recipe, data, *settings.items())
        if key not in runs:
            runs[key] = tmp_path_factory.mktemp(recipe)
            length = {"sudoku": 81, "moons": 2, "chains": 32}.get(recipe, 16)
            flops = 4e7 if recipe == "moons" else 4e8
            own = {"budget.flops": flops, "model.length": length, "optimizer.lr": 0.02}
            own |= {name.replace("__", "."): value for name, value in settings.items()}
            flags = [*small_flags(data, own), "--out", runs[key]]
            assert status_of("train", "--recipe", recipe, *flags) == 0
        return runs[key]

    return run


@pytest.fixture
def no_gradient_check(monkeypatch):
    """For a test that counts a run's passes, since the check at its start makes some too."""
    monkeypatch.setattr("pretrain.training.step.gradient_check.gradient_problem", lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _doctor_imports_deepspeed_once():
    """It does that in a new process, which takes seconds."""
    from pretrain.training.tools import preflight

    with mock.patch.object(preflight, "_deepspeed", cache(preflight._deepspeed)):
        yield
