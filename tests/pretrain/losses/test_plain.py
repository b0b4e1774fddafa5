import pytest
import torch
import torch.nn.functional as F

from data_pipeline import UserError
from pretrain.extend import REMOVED_LOGIT, CrossEntropy, PlainLoss, Scored
from pretrain.losses.fused import fused_loss
from tests import oracle

SCORED = 1100  # Two chunks of unequal length.
OTHER_WEIGHT = torch.ones(1, requires_grad=True)


def cross_entropy(logits, tokens):
    return F.cross_entropy(logits, tokens, reduction="none")


def smoothed(logits, tokens):
    return F.cross_entropy(logits, tokens, reduction="none", label_smoothing=0.1)


def smoothed_over_real_tokens(logits, tokens):
    real = logits > REMOVED_LOGIT
    spread = -(logits.log_softmax(1) * real).sum(1) / real.sum(1)
    return 0.9 * cross_entropy(logits, tokens) + 0.1 * spread


def with_z_loss(logits, tokens):
    return cross_entropy(logits, tokens) + 0.1 * logits.logsumexp(1) ** 2


def case(**shape):
    head = oracle.random_network(**shape).output
    hidden = torch.randn(3, 500, 8).double().requires_grad_()
    positions, weights = torch.randperm(1500)[:SCORED], torch.rand(SCORED).double()
    return head, hidden, Scored(positions, weights, torch.randint(10, (SCORED,)))


def value_and_gradients(total, head, hidden):
    return total, torch.autograd.grad(total, [hidden, *head.parameters()])


@pytest.mark.parametrize(
    ("function", "reference", "shape"),
    [
        (smoothed_over_real_tokens, smoothed, {}),
        (smoothed, smoothed, {"mask_id": None}),
        (with_z_loss, with_z_loss, {"block": "swiglu", "vocab": 14}),
    ],
)
def test_a_plain_loss_in_chunks_equals_autograd_on_all_logits(function, reference, shape):
    head, hidden, scored = case(**shape)
    terms = [scored.term(PlainLoss.of(function, scored.tokens.numpy()))]
    logits = F.linear(hidden.flatten(0, 1)[scored.positions], head.weight, head.bias)
    real = [token for token in range(len(head.weight)) if token != head.mask_id]
    dense = (scored.weights * reference(logits[:, real], scored.tokens)).sum()
    torch.testing.assert_close(
        value_and_gradients(fused_loss(head, hidden, terms).total, head, hidden),
        value_and_gradients(dense, head, hidden),
    )
    with torch.inference_mode():
        torch.testing.assert_close(fused_loss(head, hidden, terms).total, dense)


def test_in_half_precision_with_a_padded_head_it_equals_the_closed_form():
    head, hidden, scored = case()
    head, hidden = head.bfloat16(), hidden.detach().float().requires_grad_()
    plain, closed = (
        value_and_gradients(fused_loss(head, hidden, [scored.term(loss)]).total, head, hidden)
        for loss in (PlainLoss.of(cross_entropy, scored.tokens), CrossEntropy(scored.tokens))
    )
    torch.testing.assert_close(plain, closed, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (F.cross_entropy, "one loss for each"),
        (lambda logits, tokens: cross_entropy(logits.detach(), tokens), "has no gradient"),
        (lambda *given: OTHER_WEIGHT * cross_entropy(*given), "neither train nor save"),
        (smoothed, "the logit of the mask"),
    ],
)
def test_a_loss_that_would_train_wrongly_is_refused(function, message):
    head, hidden, scored = case(vocab=14)
    with pytest.raises(UserError, match=message):
        fused_loss(head, hidden, [scored.term(PlainLoss.of(function, scored.tokens))])


def test_an_argument_of_other_positions_is_refused():
    _, _, scored = case()
    with pytest.raises(UserError, match=r"argument 1 .* each of the 1100 scored positions"):
        scored.term(PlainLoss.of(cross_entropy, torch.zeros(1500)))
