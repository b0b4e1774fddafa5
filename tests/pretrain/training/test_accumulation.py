"""A step's shortcuts against plain autograd, and the trial that guards them on a GPU."""

from dataclasses import replace
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils._python_dispatch import TorchDispatchMode

from pretrain.losses import fused
from pretrain.losses.fused import cross_entropy_in_one_pass
from pretrain.network.config import CAUSAL, NetworkConfig
from pretrain.network.layers import Linear, Norm
from pretrain.objectives.interface import Denoiser
from pretrain.training.step import accumulation, gradient_check
from pretrain.training.step.accumulation import Accumulator
from tests import oracle

CPU = torch.device("cpu")
EAGER = gradient_check.Setup(shortcuts=True, compiled=False, attention="default")
DIT = NetworkConfig(vocab=31, layers=3, width=16, heads=2, mlp_width=24, mask_id=30, length=12)
NETWORKS = {
    "dit": DIT,
    "biased": replace(DIT, attention_bias=True, loop_start=1, loop_add_input=True, loop_norm=True),
    "timed": replace(DIT, time_conditioning=True),
    "causal": replace(DIT, pattern=CAUSAL),
    "swiglu": replace(DIT, block="swiglu", qk_norm=True, tie_embeddings=True),
    "timed swiglu": replace(DIT, block="swiglu", time_conditioning=True),
    "gpt2": replace(DIT, block="gpt2", positions="absolute", attention_bias=True),
}


def assert_summed_gradient_is_autograds(network, *, shortcuts):
    config = network.config
    example = gradient_check._example(config, longest=64)

    def loss(of, seed):
        torch.manual_seed(seed)
        return (1 + seed) * example.loss(Denoiser(of, 3)).total

    plain = loss(network, 0) + loss(network, 1)
    expected = torch.autograd.grad(plain, list(network.parameters()))
    accumulator = Accumulator(network, shortcuts=shortcuts)
    for _ in range(2):
        network.zero_grad()
        accumulator.begin()
        for seed in (0, 1):
            accumulator.add(loss(accumulator.working_copy, seed))
        accumulator.finish().backward()
        for weight, right in zip(network.parameters(), expected, strict=True):
            assert (weight.grad - right).norm() <= 1e-9 * right.norm()


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_summed_gradient_is_autograds_with_dropout_on(name, shortcuts):
    network = oracle.random_network(replace(NETWORKS[name], dropout=0.3)).double().train()
    assert accumulation.foreign_part(network) is None
    assert_summed_gradient_is_autograds(network, shortcuts=shortcuts)


class LoRA(Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=base.bias is not None)
        self.a = nn.Parameter(torch.randn(2, base.in_features))
        self.b = nn.Parameter(torch.randn(base.out_features, 2))
        self.alpha = nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return super().forward(x) + self.alpha * x @ self.a.T @ self.b.T


class Routed(nn.Module):
    """The router reads the MLP's input, which folding would change."""

    def __init__(self, mlp):
        super().__init__()
        self.up = mlp.up
        self.down = mlp.down
        self.router = Linear(DIT.width, 1)

    def forward(self, x, context):
        return self.router(x).sigmoid() * self.down(F.gelu(self.up(x)))


class Squashed(Norm):
    def forward(self, h, modulation=None):
        return super().forward(h, modulation).tanh()


def add_gain(layer):
    layer.mlp.gain = nn.Parameter(torch.ones(DIT.width))
    layer.mlp.register_forward_pre_hook(lambda mlp, inputs: mlp.gain * inputs[0])


def squashed_forward(linear, x):
    return Linear.forward(linear, x).tanh()


# Each changes a network, and is given its first layer too.
CHANGES = {
    "LoRA on qkv": lambda _, layer: layer.set_submodule("attention.qkv", LoRA(layer.attention.qkv)),
    "another MLP": lambda _, layer: layer.set_submodule("mlp", Routed(layer.mlp)),
    "another norm": lambda _, layer: setattr(layer.mlp_norm, "__class__", Squashed),
    "a hook": lambda _, layer: layer.mlp_norm.register_forward_hook(lambda _, x, y: y.tanh()),
    "a hook with a weight": lambda _, layer: add_gain(layer),
    "a parametrization": lambda _, layer: weight_norm(layer.attention.out),
    "a patched method": lambda _, layer: setattr(
        layer.mlp.down, "forward", MethodType(squashed_forward, layer.mlp.down)
    ),
    "a shared matrix": lambda network, layer: setattr(
        layer.mlp.up, "weight", network.tail_blocks["2"].mlp.up.weight
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_network_that_is_not_exactly_ours_gets_its_own_gradients(change):
    network = oracle.random_network(DIT)
    CHANGES[change](network, network.loop.mid_blocks["0"])
    assert_summed_gradient_is_autograds(network.double(), shortcuts=True)


def test_a_weight_that_the_shortcuts_do_not_know_is_named():
    network = oracle.random_network(DIT)
    network.tail_blocks["1"].attention.sinks = nn.Parameter(torch.zeros(2))
    assert "tail_blocks.1.attention.sinks" in accumulation.foreign_part(network)


def test_many_bf16_micro_batches_are_summed_in_float32():
    network = oracle.random_network(DIT).bfloat16()
    example = gradient_check._example(DIT, longest=64)
    accumulator = Accumulator(network, shortcuts=True)

    def gradients(count):
        network.zero_grad()
        accumulator.begin()
        for _ in range(count):
            accumulator.add(example.loss(Denoiser(accumulator.working_copy, 1)).total)
        accumulator.finish().backward()
        return [weight.grad / count for weight in network.parameters()]

    torch.testing.assert_close(gradients(64), gradients(1), rtol=0, atol=0)


class Counting(TorchDispatchMode):
    additions = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.additions += operator is torch.ops.aten.add_.Tensor
        return operator(*arguments, **keywords or {})


def test_the_additions_of_a_micro_batch_do_not_grow_with_the_layers():
    def additions(layers, shortcuts):
        accumulator = Accumulator(
            oracle.random_network(replace(DIT, layers=layers)), shortcuts=shortcuts
        )
        accumulator.begin()
        loss = (
            gradient_check._example(DIT, longest=64)
            .loss(Denoiser(accumulator.working_copy, 1))
            .total
        )
        with Counting() as counting:
            accumulator.add(loss)
        return counting.additions

    assert additions(2, shortcuts=True) == additions(6, shortcuts=True)
    assert additions(2, shortcuts=False) < additions(6, shortcuts=False)


def test_the_trial_passes_the_shortcuts_and_names_a_wrong_one(monkeypatch):
    def problem():
        return gradient_check.gradient_problem(EAGER, DIT, torch.bfloat16, CPU)

    torch.manual_seed(0)
    assert problem() is None
    with monkeypatch.context() as patch:
        patch.setattr(accumulation, "add_product", lambda total, a, b: total.copy_(a @ b))
        assert "is wrong" in problem()
    with monkeypatch.context() as patch:
        real = accumulation._gated
        patch.setattr(
            accumulation, "_gated", lambda name, layer, gate: real(name, layer, gate.detach())
        )
        assert "is wrong" in problem()
    monkeypatch.setattr(accumulation, "add_product", None)
    assert "not callable" in problem()


@pytest.mark.parametrize("adds", [True, False])
def test_a_widening_matmul_is_used_only_if_it_adds(monkeypatch, adds):
    used = []

    def widened(total, left, right):
        used.append(len(total))
        total.addmm_(left.float(), right.float(), beta=int(adds))

    monkeypatch.setattr(fused, "_add_widened", widened)
    monkeypatch.setattr(fused, "_widens_in_the_matmul", fused._widens_in_the_matmul.__wrapped__)
    total = torch.ones(2, 2)
    fused.add_product(total, *torch.ones(2, 2, 2).bfloat16())
    assert (total.tolist(), 2 in used) == ([[3, 3], [3, 3]], adds)


@pytest.mark.parametrize("spread", [0.0, 1.0, 12.0])
def test_the_loss_in_one_pass_is_cross_entropy(spread):
    torch.manual_seed(0)
    raw = 500 + spread * torch.randn(64, 40)
    tokens = torch.randint(36, (64, 1))
    values, (direction, scale) = cross_entropy_in_one_pass(raw, tokens, vocab=37, mask_id=36)
    logits = raw[:, :36].double().requires_grad_()
    expected = F.cross_entropy(logits, tokens[:, 0], reduction="none")
    (gradient,) = torch.autograd.grad(expected.sum(), logits)
    torch.testing.assert_close(values, expected.float(), rtol=1e-5, atol=1e-5)
    found = scale[:, None] * direction
    torch.testing.assert_close(found, F.pad(gradient, (0, 4)).float(), rtol=1e-4, atol=1e-6)


def test_the_loss_in_one_pass_stays_finite_when_a_run_diverges():
    raw = torch.tensor([[0.0, 3000.0, -5.0], [3000.0, 0.0, -5.0]])
    values, (direction, scale) = cross_entropy_in_one_pass(raw, torch.tensor([[0], [0]]), 3, None)
    assert values.tolist() == pytest.approx([3000, 0], abs=1e-6)
    torch.testing.assert_close(scale[:, None] * direction, torch.tensor([[-1.0, 1, 0], [0, 0, 0]]))
