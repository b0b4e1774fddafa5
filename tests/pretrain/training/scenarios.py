"""Runs a list of trainings in one launch: `python scenarios.py FILE` on every rank."""

import gc
import json
import os
import sys
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from unittest import mock

import psutil
import torch

from data_pipeline import UserError
from pretrain.extend import MaskedObjective, TokenPrediction
from pretrain.formats.run_folder import RunFolder, committed, read_checksummed, write_checksummed
from pretrain.training import validation
from pretrain.training.launching.launch import find_place
from pretrain.training.launching.process_group import process_group
from pretrain.training.launching.stopping import StopRequest
from pretrain.training.start import train
from pretrain.training.step import engine, gradient_check
from tests.ranks import exit_codes, start_ranks
from tests.support import file_contents, small_plan

CONSTANT = {"optimizer.schedule": "constant", "optimizer.warmup": 0.0, "model.dropout": 0.1}


def as_released(run, version):
    """Take from a run's files what that release did not know of its origin."""
    run.record_file.unlink()
    summary = run.summary()
    origin = ["data_fingerprint", "initial_weights_sha256", "position", "parent"]
    for key in ["keeps_unscored_rows", *(origin[2:] if version == "0.1.0" else [])]:
        del summary[key]
    run.summary_file.write_text(json.dumps(summary))
    for path in run.checkpoints.glob("*/checkpoint.json"):
        index = read_checksummed(path, "checkpoint")
        record = index.pop("record")
        if version == "0.2.0":
            index["origin"] = {key: record[key] for key in origin}
        write_checksummed(path, index)
    for path in run.path.glob("**/config.json"):
        config = json.loads(path.read_text())
        del config["training_data"], config["checksum"]
        write_checksummed(path, config)


def assert_same_training(whole, continued):
    """Weights, moments and averages to the bit, and every step's loss and cost."""
    for pattern in ("model/*.safetensors", f"*/{committed(whole.checkpoints)[0].name}/part-*"):
        assert file_contents(whole.path, pattern) == file_contents(continued.path, pattern) != {}
    for key in ("step", "loss", "loops", "flops", "executed_flops", "tokens"):
        assert [line[key] for line in whole.metrics()] == [
            line[key] for line in continued.metrics()
        ]


class LopsidedPrediction(TokenPrediction):
    """On rank 1 the head's gradient is complete last, and on rank 0 first."""

    def loss(self, online, target=None):
        nothing = 0 * online.head.weight.sum() if os.environ["RANK"] == "1" else 0
        loss = super().loss(online, target)
        return loss._replace(total=loss.total + nothing)


class Lopsided(MaskedObjective):
    def example(self, batch, draws, moment):
        usual = self.likelihood_example(batch, draws)
        return LopsidedPrediction(usual.inputs, usual.scored)


class Spiked(MaskedObjective):
    """The gradient of step 34 is a hundred times as large."""

    def example(self, batch, draws, moment):
        usual = self.likelihood_example(batch, draws)
        usual.scored.weights.mul_(100 if draws.step == 34 else 1)
        return usual


SPIKED = {"objective.kind": "tests.pretrain.training.scenarios:Spiked", "preset": "tuned"}


class StopAfter(StopRequest):
    """Asks to stop once the run has logged a step.

    `written` has the bytes that this process had written, to sockets too, after each step.
    """

    def __init__(self, folder, step):
        super().__init__()
        self.folder, self.step = folder, step
        self.written = []

    def pending(self):
        self.written.append(psutil.Process().io_counters().write_chars)
        return any(line["step"] == self.step for line in self.folder.metrics())


@contextmanager
def noting_peak_memory(folder, rank):
    """Of all tensors, from the making of the network to the end of the last step."""
    if folder.path.parent.name != "memory":
        yield
        return
    update = engine.Engine.update

    def marked(*arguments, **keywords):
        with torch.profiler.record_function("update"):
            return update(*arguments, **keywords)

    with (
        mock.patch.object(engine.Engine, "update", marked),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        yield
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    end = max(each.end_ns() for each in events if each.name() == "update")
    changes = [each.nbytes() for each in events if each.start_ns() < end]
    (folder.path / f".peak-{rank}").write_text(str(max(accumulate(changes))))


def scenario(out, recipe, data, settings, ds_config="zero2", stop_after=None):
    return [str(out), recipe, str(data), settings, str(ds_config), stop_after]


def run_on_ranks(world, scenarios, folder):
    path = folder / "scenarios.json"
    path.write_text(json.dumps(scenarios))
    assert exit_codes(start_ranks(world, __file__, path), seconds=1800) == [0] * world


def run_scenarios(scenarios):
    with process_group(find_place(), timeout_minutes=2) as ranks:
        for out, recipe, data, settings, ds_config, stop_after in scenarios:
            plan, deepspeed = small_plan(recipe, data, settings, ds_config, ranks.world)
            folder = RunFolder(Path(out))
            stop = StopAfter(folder, stop_after)
            try:
                with (
                    mock.patch.object(engine, "Partition", wraps=engine.Partition) as made,
                    noting_peak_memory(folder, ranks.rank),
                ):
                    train(plan, deepspeed, folder, ranks, stop)
                if made.called:
                    _, fragments, _ = made.call_args.args
                    (folder.path / f".held-{ranks.rank}").write_text(json.dumps(list(fragments)))
                if ranks.main:
                    (folder.path / ".written").write_text(json.dumps(stop.written))
            except UserError as error:
                print(f"{out}: {error}", file=sys.stderr)
            gc.freeze()


if __name__ == "__main__":
    # Counting the whole corpus for the controls would take as long as the steps.
    validation.COUNTED_TOKENS = 4096
    os.fsync = lambda _: None
    # Its fallbacks would hide a wrong step from the tests that compare these runs.
    gradient_check.gradient_problem = lambda *_: None
    torch.compiler.set_stance(force_backend="aot_eager")
    run_scenarios(json.loads(Path(sys.argv[1]).read_text()))
