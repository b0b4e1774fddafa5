from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from pretrain.losses.divergences import (
    JSD,
    CrossEntropy,
    ForwardKL,
    OneHotJSD,
    ReverseKL,
    SmoothedReverseKL,
    UniformBound,
)
from pretrain.losses.fused import Term, fused_loss
from pretrain.network.inputs import Inputs
from pretrain.network.vocabulary_head import chunks
from tests import oracle

ROWS, LENGTH, SCORED = 3, 500, 1100  # Two chunks of unequal length.


def loss_and_formula(name, tokens, log_p):
    clean = F.one_hot(tokens, 11).double()
    alpha = 0.001 + 0.998 * torch.rand(len(tokens)).double()
    noisy = torch.where(torch.rand(len(tokens)) < 0.5, tokens, torch.randint_like(tokens, 10))

    def bound(q, **options):
        real = torch.arange(11) < 10
        return oracle.uniform_bound(
            q[:, None], tokens[:, None], noisy[:, None], alpha, real, **options
        )[:, 0]

    return {
        "cross-entropy": (CrossEntropy(tokens), lambda q: oracle.kl(clean, q)),
        "one-hot JSD": (OneHotJSD(tokens), lambda q: oracle.jsd(clean, q)),
        "JSD": (JSD(lambda chunk: log_p[chunk].clone()), lambda q: oracle.jsd(log_p.exp(), q)),
        "forward KL": (
            ForwardKL(lambda chunk: log_p[chunk].clone()),
            lambda q: oracle.kl(log_p.exp(), q),
        ),
        "reverse KL": (
            ReverseKL(lambda chunk: log_p[chunk].clone()),
            lambda q: (q * (q.clamp_min(1e-300).log() - log_p)).sum(1),
        ),
        "smoothed": (
            SmoothedReverseKL(tokens),
            lambda q: oracle.divergence("reverse_kl", clean, q, to_token=tokens >= 0),
        ),
        "uniform": (UniformBound(tokens, noisy, alpha, 10), bound),
        "leave-one-out": (
            UniformBound(tokens, noisy, alpha, 10, True),
            partial(bound, leave_one_out=True),
        ),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "cross-entropy",
        "one-hot JSD",
        "JSD",
        "forward KL",
        "reverse KL",
        "smoothed",
        "uniform",
        "leave-one-out",
    ],
)
@pytest.mark.parametrize("block", ["dit", "swiglu"])
@pytest.mark.parametrize("sharpness", [1, 15])
def test_fused_loss_matches_the_dense_formula_in_value_and_gradient(name, block, sharpness):
    head = oracle.random_network(block=block).output
    hidden = (sharpness * torch.randn(ROWS, LENGTH, 8).double()).requires_grad_()
    positions, weights = torch.randperm(ROWS * LENGTH)[:SCORED], torch.rand(SCORED).double()
    log_p = head.logits(sharpness * torch.randn(SCORED, 8).double()).log_softmax(1).detach()
    loss, formula = loss_and_formula(name, torch.randint(10, (SCORED,)), log_p)

    fused = fused_loss(head, hidden, [Term(positions, weights, loss)])
    q = F.linear(hidden.flatten(0, 1)[positions], head.weight, head.bias)[:, :10].softmax(1)
    dense = weights * formula(F.pad(q, (0, 1)))

    by_row = torch.zeros(ROWS).double().index_add(0, positions // LENGTH, dense.detach())
    torch.testing.assert_close(fused.by_row, by_row)
    leaves = [hidden, *head.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(0.7 * fused.total, leaves),
        torch.autograd.grad(0.7 * dense.sum(), leaves),
    )


def test_with_no_scored_position_every_parameter_still_gets_a_gradient():
    network, nothing = oracle.random_network(), torch.zeros(0, dtype=torch.int64)
    hidden = network(Inputs(torch.zeros(1, 4, dtype=torch.int64)))
    fused_loss(
        network.output, hidden, [Term(nothing, torch.zeros(0), CrossEntropy(nothing))]
    ).total.backward()
    assert all(p.grad is not None and not p.grad.any() for p in network.parameters())


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_largest_tensor_does_not_grow_with_the_batch():
    head, sizes = oracle.random_network(vocab=2000).output, []
    for rows in (2, 20):
        hidden, count = torch.randn(rows, LENGTH, 8).double().requires_grad_(), rows * LENGTH
        term = Term(torch.arange(count), torch.ones(count), CrossEntropy(torch.arange(count) % 9))
        with LargestTensor() as largest:
            fused_loss(head, hidden, [term]).total.backward()
        sizes.append(largest.elements)
    assert sizes[0] == sizes[1] < 2 * LENGTH * 2000


@pytest.mark.parametrize("block", ["dit", "swiglu"])
def test_a_wide_vocabulary_is_projected_in_strips_without_a_seam(block):
    head, states = (
        oracle.random_network(vocab=1100, block=block).output,
        torch.randn(70, 8).double(),
    )
    with torch.no_grad():
        expected = F.linear(states, head.weight, head.bias).index_fill(1, torch.tensor(10), -1e6)
        torch.testing.assert_close(head.logits(states), expected)


@pytest.mark.parametrize("vocab", [301, 50_258, 250_000, 2_000_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_chunk_of_logits_has_a_bounded_size_at_any_vocabulary(vocab, dtype):
    head = SimpleNamespace(weight=torch.empty(vocab, 0))
    parts = chunks(5000, head, dtype)
    assert [index for part in parts for index in range(5000)[part]] == list(range(5000))
    assert max(part.stop - part.start for part in parts) * vocab * dtype.itemsize <= 160 * 2**20
