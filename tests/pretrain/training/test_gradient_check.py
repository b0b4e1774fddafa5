"""A run falls back until its gradients are right, and stops if they never are."""

import logging
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from safetensors.torch import load_file

from data_pipeline import UserError
from pretrain.network.config import NetworkConfig
from pretrain.network.layers import call_compiled
from pretrain.ranks import Ranks
from pretrain.training.step import accumulation, gradient_check, learner
from pretrain.training.step.attention import attention_backend
from pretrain.training.step.gradient_check import Setup, checked_setup, gradient_problem
from pretrain.training.step.learner import Learner
from tests.support import error_of, small_flags, status_of

CPU = torch.device("cpu")
NETWORK = NetworkConfig(vocab=31, layers=2, width=16, heads=2, mlp_width=24, mask_id=30, length=12)
FASTEST = Setup(shortcuts=True, compiled=True, attention="flash")


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.fixture
def wrong_attention(monkeypatch):
    """Makes the gradient of attention wrong whenever `is_wrong()` says so."""
    real = torch.nn.functional.scaled_dot_product_attention

    def install(is_wrong):
        def attention(*arguments, **options):
            output = real(*arguments, **options)
            return WrongGradient.apply(output) if is_wrong() else output

        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)

    return install


def chosen(fastest=FASTEST, dtype=torch.float32):
    with torch.compiler.set_stance(force_backend="eager"):
        return checked_setup(fastest, NETWORK, dtype, Ranks(0, 1, CPU, timedelta(minutes=1)))


@pytest.mark.slow
def test_wrong_compiled_gradients_cost_the_compiler_and_not_the_shortcuts(wrong_attention, caplog):
    wrong_attention(torch.compiler.is_compiling)
    with caplog.at_level(logging.WARNING):
        assert chosen() == FASTEST._replace(compiled=False)
    assert "without shortcuts, compiled, and with flash attention: " in caplog.text


def test_a_node_that_cannot_compile_trains_uncompiled(caplog):
    def no_compiler(graph, inputs):
        raise RuntimeError("no C compiler")

    ranks = Ranks(0, 1, CPU, timedelta(minutes=1))
    with torch.compiler.set_stance(force_backend=no_compiler), caplog.at_level(logging.WARNING):
        setup = checked_setup(FASTEST, NETWORK, torch.float32, ranks)
    assert setup == FASTEST._replace(compiled=False)
    assert "the run is slower" in caplog.text


def test_a_hook_that_reaches_past_the_working_copy_stops_the_run(
    packed, tmp_path, monkeypatch, capsys
):
    real = learner.initial_network

    def hooked(plan, device):
        network = real(plan, device)
        gain = network.final_norm.weight
        network.embedding.register_forward_hook(lambda _, ids, embedded: gain * embedded)
        return network

    monkeypatch.setattr(learner, "initial_network", hooked)
    flags = [*small_flags(packed, {"budget.steps": 2}), "--out", tmp_path]
    message = error_of(capsys, "train", *flags)
    assert "no shortcuts, because embedding has a hook" in message
    assert "would neither train nor save it" in message


def test_wrong_shortcuts_and_a_wrong_kernel_are_each_left_out(wrong_attention, monkeypatch):
    eager = FASTEST._replace(compiled=False)
    with monkeypatch.context() as patch:
        patch.setattr(accumulation, "add_product", lambda total, a, b: total.copy_(a @ b))
        assert chosen(eager) == eager._replace(shortcuts=False)
    wrong_attention(torch.backends.cuda.flash_sdp_enabled)
    assert chosen(eager) == Setup(shortcuts=False, compiled=False, attention="math")


def test_a_run_does_not_start_if_nothing_agrees(monkeypatch, packed, tmp_path, capsys):
    real = gradient_check._summed_loss
    monkeypatch.setattr(gradient_check, "_summed_loss", lambda *a, **k: 2 * real(*a, **k))
    with pytest.raises(UserError, match="no way to compute a step"):
        chosen(FASTEST._replace(compiled=False))
    flags = [*small_flags(packed, {"budget.steps": 2}), "--out", tmp_path / "run"]
    assert "would learn wrongly" in error_of(capsys, "train", *flags)


@pytest.mark.slow
def test_the_real_compiler_gives_the_plain_gradients():
    network = replace(NETWORK, block="swiglu", loop_add_input=True, loop_norm=True)
    assert gradient_problem(FASTEST, network, torch.float32, CPU) is None


@pytest.mark.slow
def test_each_compiled_run_gets_its_own_attention_kernel():
    """torch's cache of compiled graphs has no key for the attention back end."""

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    for name in ("flash", "math"):
        torch.compiler.reset()
        with attention_backend(name):
            call_compiled(attend, torch.ones(1, 2, 8, 16), varying=())
            with torch.profiler.profile() as profile:
                call_compiled(attend, torch.ones(1, 2, 8, 16), varying=())
        assert any("flash" in event.name for event in profile.events()) == (name == "flash")


@pytest.mark.slow
@pytest.mark.parametrize("ds_config", ["zero1", "zero2"])
def test_every_weight_is_aligned_in_every_step(packed, tmp_path, monkeypatch, ds_config):
    learn = Learner.learn
    offsets = set()

    def watched(learner, *arguments, **options):
        offsets.update(weight.data_ptr() % 16 for weight in learner._engine._engine.parameters())
        return learn(learner, *arguments, **options)

    def weights_of(name):
        flags = [*small_flags(packed, {"budget.steps": 3, "model.mlp_width": 13})]
        assert status_of("train", *flags, "--ds_config", ds_config, "--out", tmp_path / name) == 0
        return load_file(tmp_path / name / "model/model.safetensors")

    monkeypatch.setattr(Learner, "learn", watched)
    aligned = weights_of("aligned")
    assert offsets == {0}
    monkeypatch.setattr("pretrain.training.step.engine._ALIGNMENT_BYTES", 1)
    torch.testing.assert_close(aligned, weights_of("packed"))
    assert offsets > {0}
