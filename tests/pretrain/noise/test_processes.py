"""Both noise processes against Bayes' rule on a tiny vocabulary, and the reference's numbers."""

import itertools

import numpy as np
import pytest
import torch

from pretrain.draws import Draws
from pretrain.losses.divergences import UniformBound
from pretrain.noise import gaussian, masked, schedule, uniform
from tests import oracle
from tests.support import GOLDEN

K = 3  # Tokens 0, 1 and 2. Token 3 is the mask.
QUANTILES = (np.arange(60_000)[None] + 0.5) / 60_000


def forward(noise, t, s=0.0):
    """q(x_t | x_s) as a matrix [from, to]."""
    keep = schedule.alpha(t) / schedule.alpha(s)
    noisy = np.array([0, 0, 0, 1.0] if noise == "masked" else [1 / K] * K + [0])
    return keep * np.eye(K + 1) + (1 - keep) * noisy


def bridge(noise, x0, xt, t, s):
    """The law of our x_s, measured on an even grid of its draws."""
    t, s, full = np.array([t]), np.array([s]), np.ones(QUANTILES.shape, np.int64)
    if noise == "masked":
        xs = np.where(masked.bridge(full * xt == K, t, s, QUANTILES), K, x0)
    else:
        random = np.arange(full.size)[None] % K
        xs = uniform.bridge(
            full * x0, full * xt, *schedule.alpha(np.array([t, s])), K, QUANTILES, random
        )
    return np.bincount(xs[0], minlength=K + 1) / xs.size


def reachable(noise, x0):
    return [x0, K] if noise == "masked" else range(K)


@pytest.mark.parametrize("noise", ["masked", "uniform"])
@pytest.mark.parametrize(("t", "s"), [(0.9, 0.5), (0.3, 0.1), (0.6, 0.0)])
def test_bridges_are_bayes_rule_and_compose(noise, t, s):
    for xt in reachable(noise, 1):
        joint = forward(noise, s)[1] * forward(noise, t, s)[:, xt]
        np.testing.assert_allclose(bridge(noise, 1, xt, t, s), joint / joint.sum(), atol=1e-4)
        halfway = bridge(noise, 1, xt, t, (t + s) / 2)
        in_two = sum(halfway[x] * bridge(noise, 1, x, (t + s) / 2, s) for x in reachable(noise, 1))
        np.testing.assert_allclose(in_two, joint / joint.sum(), atol=2e-4)


@pytest.mark.parametrize("noise", ["masked", "uniform"])
def test_the_exact_posterior_is_a_fixed_point_of_the_consistency_operator(noise):
    data, (t, s) = np.random.default_rng(0).dirichlet(np.ones(K * K)).reshape(K, K), (0.7, 0.3)

    def posterior(x, time):
        joint = data * np.outer(*(forward(noise, time)[:K, token] for token in x))
        return joint / joint.sum()

    states = list(itertools.product(range(K + (noise == "masked")), repeat=2))
    for xt in states:
        clean, after_a_hop = posterior(xt, t), np.zeros((K, K))
        for x0 in zip(*clean.nonzero(), strict=True):
            hop = np.outer(*(bridge(noise, a, b, t, s) for a, b in zip(x0, xt, strict=True)))
            after_a_hop += clean[x0] * sum(hop[xs] * posterior(xs, s) for xs in states if hop[xs])
        np.testing.assert_allclose(after_a_hop, clean, atol=2e-4)


def test_uniform_noise_never_draws_the_mask_or_an_excluded_token():
    u = QUANTILES[:, ::100]
    assert np.bincount(uniform.Alphabet(7, 2).draw(u)[0]).tolist() == [
        100,
        100,
        0,
        100,
        100,
        100,
        100,
    ]
    drawn = uniform.Alphabet(7, 2).draw(u, [np.full(u.shape, 5), np.full(u.shape, 1)])
    assert np.bincount(drawn[0]).tolist() == [150, 0, 0, 150, 150, 0, 150]


def given(name):
    inputs = GOLDEN[name]["inputs"]
    return {key: torch.from_numpy(np.array(value)) for key, value in inputs.items()}


@pytest.mark.parametrize("name", ["udlm_elbo", "duo_elbo"])
def test_the_uniform_bound_matches_the_reference_code(name):
    x = given(name)
    bound = UniformBound(x["x0"].ravel(), x["xt"].ravel(), x["alpha"].repeat_interleave(5), 7)
    values, _ = bound.formula(
        x["logits"].flatten(0, 1).log_softmax(1), *bound.arguments(slice(None))
    )
    per_token = values.view(4, 5) * (-x["dalpha"] / (7 * x["alpha"]))[:, None]
    np.testing.assert_allclose(per_token, GOLDEN[name]["outputs"]["per_token"], rtol=1e-9)


def test_the_uniform_bound_holds_in_float32_at_a_real_vocabulary():
    torch.manual_seed(0)
    size, alpha = 50_257, torch.tensor([0.001, 0.01, 0.5, 0.99, 0.999]).double().repeat(2)
    x0, xt = torch.arange(10), torch.tensor([0, 1, 2, 3, 4, 50, 60, 70, 80, 90])
    logits = 2 * torch.randn(10, size) + 12 * torch.eye(10, size)
    bound = UniformBound(x0, xt, alpha, size)
    values, _ = bound.formula(logits.log_softmax(1), *bound.arguments(slice(None)))
    exact = oracle.uniform_bound(
        logits.double().softmax(1)[:, None], x0[:, None], xt[:, None], alpha, torch.ones(size)
    )
    torch.testing.assert_close(
        values / (size * alpha), exact[:, 0] / (size * alpha), rtol=1e-4, atol=1e-4
    )


def test_the_uniform_posterior_matches_the_reference_code():
    x, expected = given("uniform_posterior"), GOLDEN["uniform_posterior"]["outputs"]
    clean = {
        "probs_given_model": x["logits"].softmax(-1),
        "probs_given_x0": torch.eye(7).double()[x["x0"]],
    }
    for (name, f), row in itertools.product(clean.items(), range(4)):
        alphas = x["alpha_t"][row].item(), x["alpha_s"][row].item()
        ours = uniform.posterior(f[row], x["xt"][row], *alphas, uniform.Alphabet(7, None))
        np.testing.assert_allclose(ours, expected[name][row], atol=1e-12)


def test_leaving_the_own_token_out_equals_drawing_a_clean_token_and_bridging():
    f, (t, s) = np.array([0.5, 0.2, 0.3, 0.0]), (0.6, 0.4)
    alpha_t, alpha_s, xt = *schedule.alpha(np.array([t, s])).tolist(), torch.tensor([2])
    converted = uniform.leave_own_token_out(torch.tensor(f)[None], xt, alpha_t, K)
    ours = uniform.posterior(converted, xt, alpha_t, alpha_s, uniform.Alphabet(K + 1, K))[0]
    np.testing.assert_allclose(
        ours, sum(f[x0] * bridge("uniform", x0, 2, t, s) for x0 in range(K)), atol=1e-4
    )


@pytest.mark.parametrize("point", GOLDEN["transformation"])
def test_the_transformation_operator_matches_the_reference_code(point):
    ours = gaussian.transformation(np.array([point["gamma"]]), point["vocab_size"])
    np.testing.assert_allclose(np.ravel(ours), [point["alpha"], point["dalpha_dgamma"]], atol=1e-7)


def test_gpt2s_range_of_gamma_carries_over_to_the_published_one_for_bert():
    assert [gaussian.carried_over(end, 30_522) for end in (-3.55, -1.85)] == pytest.approx(
        [-3.5, -1.75], abs=0.03
    )


def test_order_statistics_give_the_largest_entries_of_the_dense_latent():
    x0, gamma = np.full((1, 40_000), 4), np.array([-1.0])
    latent = gaussian.Latent.draw(x0, uniform.Alphabet(21, 7), Draws(0, 0, np.arange(1), 1), 3)
    dense = np.sort(np.random.default_rng(0).normal(size=(40_000, 19)))[:, :-4:-1]
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(
            statistic(latent.xi[0, :, 1:], 0), statistic(dense, 0), atol=0.012
        )
    assert all(len(set(tokens) - {7}) == 4 for tokens in latent.tokens[0, :2000].tolist())
    alpha = gaussian.transformation(gamma, 20)[0]
    expected = (alpha * (np.arange(21) == 4) + (1 - alpha) / 20) * (np.arange(21) != 7)
    np.testing.assert_allclose(np.bincount(latent.argmax(gamma)[0]) / 40_000, expected, atol=0.007)
