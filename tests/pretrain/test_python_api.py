import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pretrain
from pretrain.objectives.answer_scoring import Request, _parts
from pretrain.training.step.learner import Learner
from tests.ranks import exit_codes, start_ranks
from tests.support import SMALL, file_contents, small_flags, status_of, turns


def test_train_is_the_command(packed, tmp_path):
    own = {"optimizer.betas": [0.8, 0.9], "name": 'a "b"'}
    flags = [*small_flags(packed, own), "--flops", "1e8", "--preset", "tuned"]
    assert status_of("train", "--recipe", "mdlm", *flags, "--out", tmp_path / "command") == 0
    run = pretrain.train(
        recipe="mdlm",
        preset="tuned",
        data=packed,
        flops=1e8,
        out=tmp_path / "call",
        settings=SMALL | own,
    )
    assert run.finished
    assert run.summary()["steps"] == run.metrics()[-1]["step"]
    for pattern in ("recipe.toml", "model/*"):
        assert file_contents(run.path, pattern) == file_contents(tmp_path / "command", pattern)
    assert pretrain.load(run).config.flops == run.summary()["flops"]
    with pytest.raises(pretrain.UserError, match=r"unknown key 'optimizer\.rate'"):
        pretrain.train(data=packed, out=tmp_path / "bad", settings={"optimizer": {"rate": 1}})


def train(data, out):
    return pretrain.train(recipe="mdlm", data=data, out=out, settings=SMALL | {"budget.steps": 3})


def process_state():
    return {
        "environment": dict(os.environ),
        "handlers": [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "generator": torch.get_rng_state().tolist(),
        "gradients": torch.is_grad_enabled(),
        "group": torch.distributed.is_initialized(),
    }


@pytest.mark.slow
def test_train_leaves_its_process_as_it_found_it(packed, tmp_path, monkeypatch):
    weights = file_contents(train(packed, tmp_path / "usual").path, "model/*.safetensors")
    with torch.no_grad():
        before = process_state()
        runs = [train(packed, tmp_path / "no_grad")]
        assert process_state() == before
    with ThreadPoolExecutor() as threads:
        runs.append(threads.submit(train, packed, tmp_path / "thread").result())
    assert [file_contents(run.path, "model/*.safetensors") for run in runs] == [weights] * 2

    learn = Learner.learn

    def interrupted(*arguments, **options):
        os.kill(os.getpid(), signal.SIGINT)
        return learn(*arguments, **options)

    before = process_state()
    monkeypatch.setattr(Learner, "learn", interrupted)
    assert train(packed, tmp_path / "stopped").state == "stopped"
    assert process_state() == before


@pytest.mark.slow
def test_two_ranks_can_train_one_run_after_another(packed, tmp_path):
    assert exit_codes(start_ranks(2, __file__, packed, tmp_path), seconds=200) == [0, 0]
    first, second = (file_contents(tmp_path / name, "model/*.safetensors") for name in "ab")
    assert first == second != {}


def test_a_causal_nll_is_the_cross_entropy_of_the_logits(trained):
    model = pretrain.load(trained("ar"))
    ids = torch.tensor(model.encode("the value of"))
    losses = torch.nn.functional.cross_entropy(model.logits(ids)[:-1], ids[1:], reduction="none")
    assert model.nll("the value of") == pytest.approx(float(losses.mean()), abs=1e-5)
    given = len(model.encode("the")) - 1
    after = model.nll([" value of"], prompt="the")
    assert after == pytest.approx([float(losses[given:].mean())], abs=1e-5)
    assert model.nll(40 * "longer than a row ") > 0


@pytest.mark.parametrize("recipe", ["mdlm", "loopmdm"])
def test_the_bound_of_one_token_is_its_loss_under_a_mask(trained, recipe):
    model = pretrain.load(trained(recipe))
    (token,) = model.vocabulary.encode("a").tolist()
    log_f = model.logits("the<|mask|>")[-2].log_softmax(0)
    assert model.nll("a", prompt="the") == pytest.approx(-float(log_f[token]), abs=1e-4)
    batch = model.logits([model.encode("a<|mask|>"), model.encode("b<|mask|>")])
    torch.testing.assert_close(batch[1], model.logits("b<|mask|>"))


def test_a_long_text_is_scored_without_copies_of_all_that_came_before():
    text = list(range(10_000))
    parts = [part for _, part in _parts([Request([], text)], room=16)]
    assert [token for part in parts for token in part[1]] == text
    assert max(len(part[0]) for part in parts) == 16


def test_bad_arguments_are_named(trained):
    model, uniform = pretrain.load(trained("mdlm")), pretrain.load(trained("udlm"))
    assert not uniform.logits("a", t=0.1).equal(uniform.logits("a", t=0.9))
    for call, message in [
        (lambda: uniform.logits("a"), "pass a t"),
        (lambda: model.logits([[1], [1, 2]]), "equally many"),
        (lambda: model.logits([10**6]), "an id must lie"),
        (lambda: model.logits(17 * [1]), "1 to 16 ids"),
        (lambda: model.nll(["a", ""]), "without tokens"),
        (lambda: model.generate(prompt=[1, 2]), "a prompt is a text"),
        (lambda: model.generate("a"), "first argument is the count"),
        (lambda: model.generate(max_length=3), "unknown setting 'max_length'"),
        (lambda: model.generate(prompt=["a", turns("b")]), "not both"),
        (lambda: model.nll(turns("a")), "a list of texts"),
        (lambda: model.generate(prompt=None), "a prompt is a text"),
    ]:
        with pytest.raises(pretrain.UserError, match=message):
            call()


if __name__ == "__main__":
    for name in "ab":
        train(sys.argv[1], out=f"{sys.argv[2]}/{name}")
