"""Spikes, the windows of the metrics, and `pretrain status`."""

import json
import math
import shutil
import time

import numpy as np
import pytest

from data_pipeline.locking import job_lock
from pretrain.formats.run_folder import RunFolder
from pretrain.training.step.optimizer import remembered, spike_limit
from tests.pretrain.training.scenarios import SPIKED, assert_same_training, run_scenarios, scenario
from tests.support import error_of, output_of, status_of


def test_the_limit_is_six_deviations_at_the_steps_own_loop_count():
    generator = np.random.default_rng(0)
    loops, noise = generator.integers(1, 13, 128), generator.normal(1, 0.1, 128)
    plain = [(1, norm) for norm in noise]
    assert spike_limit(plain, 1) == pytest.approx(noise.mean() + 6 * noise.std())
    assert spike_limit(plain[:31], 1) == math.inf
    looped = list(zip(loops, noise * np.sqrt(loops), strict=True))
    assert [spike_limit(looped, s) / s**0.5 for s in (1, 12)] == pytest.approx([1.6] * 2, rel=0.1)


def test_a_spike_does_not_hide_the_next_and_a_lasting_rise_is_let_in():
    recent = [(1, norm) for norm in np.random.default_rng(0).normal(1, 0.1, 128)]
    assert spike_limit(remembered(recent, 1, 1e6, spike_limit(recent, 1), spikes_in_a_row=1), 1) < 2
    skipped = 0
    while (limit := spike_limit(recent, 1)) < 10:
        skipped += 1
        recent = remembered(recent, 1, 10.0, limit, spikes_in_a_row=skipped)
    assert skipped == 4


@pytest.mark.slow
def test_a_spike_is_charged_and_logged_and_a_resumed_run_skips_it_too(tmp_path, packed, capsys):
    settings = SPIKED | {"budget.steps": 42}
    sparse = settings | {"log.every_steps": 4}
    runs = [
        scenario(tmp_path / "whole", "loopmdm", packed, settings),
        scenario(tmp_path / "sparse", "loopmdm", packed, sparse),
        scenario(tmp_path / "resumed", "loopmdm", packed, settings, stop_after=33),
        scenario(tmp_path / "resumed", "loopmdm", packed, settings),
    ]
    run_scenarios(runs)
    whole, thinned, resumed = (RunFolder(tmp_path / n) for n in ("whole", "sparse", "resumed"))
    assert_same_training(whole, resumed)
    lines = whole.metrics()
    assert [line["step"] for line in lines if "skipped" in line] == [34]
    assert lines[33]["flops"] > lines[32]["flops"]
    assert (whole.summary()["skipped_steps"], whole.summary()["skipped_spikes"]) == (1, 1)

    before = 0
    for line in thinned.metrics():
        for name in ("loss", "grad_norm"):
            values = [each[name] for each in lines[before : line["step"]]]
            assert line[f"{name}_max"] == max(values)
            assert line[f"{name}_mean"] == pytest.approx(np.mean(values))
        before = line["step"]
        assert time.time() - 600 < line["time"] <= time.time()
    assert (before, line["seconds_left"]) == (42, 0)


def test_status_tells_a_live_run_from_a_dead_a_silent_and_a_sick_one(trained, tmp_path, capsys):
    run = RunFolder(shutil.copytree(trained("mdlm"), tmp_path / "runs/a"))

    def status(*, age=0, **last):
        lines = run.metrics()
        for number, line in enumerate(reversed(lines)):
            line["time"] = time.time() - age - number
        lines[-1] |= last
        run.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"st')
        (found,) = output_of(capsys, "status", tmp_path / "runs", "--json")
        return found

    assert "worse than the unigram" in status(val_nll=9.0)["problems"][0]
    finished = status(val_nll=3.0)
    assert (finished["state"], finished["healthy"], finished["ends"]) == ("finished", True, None)
    assert finished["step"] == finished["planned_steps"] == finished["saved_step"]
    weights = (run.model / "model.safetensors").rename(tmp_path / "weights")
    assert "model/ is gone" in status()["problems"][0]
    weights.rename(run.model / "model.safetensors")
    run.summary_file.write_text(json.dumps(run.summary() | {"status": "running"}))
    assert (status()["state"], status()["alive"], status()["healthy"]) == ("dead", False, False)
    with job_lock(run.lock_file):
        live = status(seconds_left=3600, healthy=True)
        assert (live["state"], live["problems"]) == ("running", [])
        assert live["ends"] == pytest.approx(time.time() + 3600, abs=30)
        assert "logged nothing for 1:00:0" in status(age=3600)["problems"][0]
        assert "well above its lowest" in status(healthy=False)["problems"][0]
        assert status_of("status", run.path) == 0
        assert "well above its lowest" in capsys.readouterr().out
    assert "does not exist" in error_of(capsys, "status", tmp_path / "absent")
