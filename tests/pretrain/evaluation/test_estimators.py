"""The estimators against enumeration, known entropies and transformers' own loss."""

import functools
import itertools
import math
import signal
import subprocess

import numpy as np
import pytest
import torch

import pretrain
from data_pipeline import UserError
from pretrain.data.layouts import Packed, Prompted
from pretrain.evaluation.gsm8k import extract_program, is_correct, run_program
from pretrain.evaluation.judge import load_judge
from pretrain.evaluation.nll import row_nlls
from pretrain.evaluation.reconstruction import bleu2
from pretrain.evaluation.statistics import mean
from pretrain.network.inputs import Inputs
from pretrain.objectives.answer_scoring import CausalScorer, DiffusionScorer, Request
from pretrain.objectives.interface import Denoiser
from tests import oracle
from tests.exact import ExactDenoiser
from tests.examples import batch_of, objective_of
from tests.support import from_hub


@pytest.mark.parametrize("recipe", ["mdlm", "udlm", "ucdlm"])
def test_with_an_exact_denoiser_the_likelihood_is_the_true_entropy(recipe):
    generator, objective = np.random.default_rng(0), objective_of(recipe)
    joint = generator.dirichlet(np.full(27, 0.3))
    network = ExactDenoiser(
        joint.reshape(3, 3, 3), objective.noise, posterior=objective.predicts_posterior
    )
    batch = batch_of(network.rows.numpy()[generator.choice(27, 8000, p=joint)], vocab=4)
    nlls, *_ = row_nlls(objective, Denoiser(network, 1), batch, np.arange(8000), draws=8, seed=0)
    (nll, stderr), entropy = mean(nlls, 3), -(joint * np.log(joint)).sum() / 3
    assert abs(nll - entropy) < 3 * stderr + 0.01 * entropy
    assert stderr < 0.02 * entropy


def test_the_standard_error_of_a_ratio_is_its_spread_over_repeats():
    generator = np.random.default_rng(0)
    counts = generator.integers(1, 50, (3000, 60))
    estimates = [mean(n * 2 + generator.normal(0, 3, 60), n) for n in counts]
    values, errors = np.array(estimates).T
    assert errors.mean() == pytest.approx(values.std(), rel=0.05)


def scorer_for(recipe, network, layout=Packed, draws=1, rows_at_once=None):
    denoiser, rows = Denoiser(network, 2), layout(network.config.length, bos=0, eos=0, pad=0)
    if recipe == "ar":
        return CausalScorer(denoiser, rows, rows_at_once)
    tokenizer = batch_of([[0]]).tokenizer
    return DiffusionScorer(objective_of(recipe), denoiser, rows, tokenizer, draws, 0, rows_at_once)


def score_of(scorer, context, answer):
    return scorer.scores([Request(context, answer)])[0]


@torch.no_grad()
def log_f(network, ids):
    return oracle.probabilities(network, Inputs(torch.tensor([ids]), None, None), 2)[0].log()


@pytest.mark.parametrize(
    ("layout", "given", "predicted", "closing"),
    [(Packed, [0, 4, 2], [7, 1, 5], [0]), (Prompted, [4, 2], [7, 1, 5, 0, 0], [])],
)
def test_the_multiple_choice_estimate_is_the_mean_over_all_unmasking_orders(
    layout, given, predicted, closing
):
    network, totals = oracle.random_network(length=7), []
    log_f_of = functools.cache(lambda *shown: log_f(network, [*given, *shown, *closing]))
    for order in itertools.permutations(range(len(predicted))):
        shown, total = [10] * len(predicted), 0.0
        for index in order:
            total += log_f_of(*shown)[len(given) + index, predicted[index]].item()
            shown[index] = predicted[index]
        totals.append(total)
    scorers = [scorer_for("mdlm", network, layout, 6000, size) for size in (6000, 999)]
    first, second = (score_of(scorer, [4, 2], [7, 1, 5]).log_likelihood for scorer in scorers)
    assert first == pytest.approx(np.mean(totals), rel=0.01)
    assert first == pytest.approx(second, rel=1e-9)


def test_a_masked_answer_of_one_token_is_exact():
    network = oracle.random_network()
    found = score_of(scorer_for("mdlm", network, draws=9), [4, 2], [7]).log_likelihood
    assert found == pytest.approx(log_f(network, [0, 4, 2, 10, 0])[3, 7].item())


def test_an_autoregressive_answer_is_exact_and_a_long_one_is_scored_in_parts():
    network = oracle.random_network(causal=True, length=8)
    scorer = scorer_for("ar", network)

    def chain(row, count):
        return sum(
            log_f(network, row)[i - 1, row[i]].item() for i in range(len(row) - count, len(row))
        )

    cut = score_of(scorer, [9, 9, 8, 4, 2], [7, 1]).log_likelihood
    assert cut == pytest.approx(chain([0, 9, 8, 4, 2, 7, 1], 2))
    parts = chain([0, 9, 1, 2, 3], 3) + chain([0, 1, 2, 3, 4, 5, 6], 3)
    assert score_of(scorer, [9], [1, 2, 3, 4, 5, 6]).log_likelihood == pytest.approx(parts)
    best = int(log_f(network, [0, 4])[-1].argmax())
    answers = [[best], [(best + 1) % 10]]
    assert [score_of(scorer, [4], answer).is_greedy for answer in answers] == [True, False]


@pytest.mark.slow
def test_the_judges_perplexity_is_transformers_own_loss():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from_hub("distilgpt2", "config.json")
    judge, text = (
        load_judge("distilgpt2", torch.device("cpu")),
        "The cat sat on the mat, and slept.",
    )
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained("distilgpt2"),
        AutoTokenizer.from_pretrained("distilgpt2"),
    )
    ids, eos = tokenizer(text)["input_ids"], tokenizer.eos_token_id
    for given, length, row, labels in [
        (text, 6, ids[:6], ids[:6]),
        (text, 99, [*ids, eos], [*ids, eos]),
        (f"<|endoftext|>{text}<|endoftext|>", 99, [eos, *ids, eos], [eos, *ids, -100]),
    ]:
        ((total, count),) = judge.scores([given], length)
        assert total / count == pytest.approx(
            model(torch.tensor([row]), labels=torch.tensor([labels])).loss.item(), rel=1e-5
        )


@pytest.mark.slow
def test_a_judge_that_is_absent_or_sees_ahead_is_refused(tmp_path):
    from transformers import BertConfig, BertForMaskedLM, BertTokenizer

    with pytest.raises(UserError, match=r"cannot load the judge.*--judge"):
        load_judge(str(tmp_path / "absent"), torch.device("cpu"))
    BertForMaskedLM(
        BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    ).save_pretrained(tmp_path)
    BertTokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a causal model"):
        load_judge(str(tmp_path), torch.device("cpu"))


def test_bleu2_clips_repeated_words():
    assert bleu2([1, 2, 3, 4], [1, 2, 3, 4]) == 100
    assert bleu2([1, 2, 2, 2], [1, 2, 3, 4]) == pytest.approx(100 * math.sqrt(2 / 4 * 1 / 3))


@pytest.mark.parametrize(
    ("body", "right"),
    [
        ("return 1000 + 234", True),
        ("import math\n    print('x' * 10**6)\n    return math.sqrt(1234**2) + 1e-4", True),
        ("return 1234\nand then the model rambles (", True),
        ("return 1235", False),
        ("return 1234.01", False),
        ("return float('nan')", False),
        ("return 1 / 0", False),
        ("import os\n    return 1234", False),
        ("open('file', 'w')\n    return 1234", False),
        ("while True: pass", False),
        ("return 9**9**9", False),
        ("x = b'x' * 2**30\n    return 1234", False),
        ("return '1234' + ' ' * 10**6", False),
    ],
)
@pytest.mark.slow
def test_generated_programs_are_scored_within_limits(body, right):
    program = extract_program(
        f"Sure:\n```python\ndef simple_math_problem():\n    {body}\n```\nDone."
    )
    assert is_correct(run_program(program), "1,234") == right


@pytest.mark.parametrize("stop", [signal.SIGUSR1, signal.SIGTERM])
def test_a_program_that_a_stop_signal_ends_is_run_again(monkeypatch, stop):
    signals = [stop]

    class Signalled(subprocess.Popen):
        def communicate(self, *arguments, **options):
            if signals:
                self.send_signal(signals.pop())
            return super().communicate(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", Signalled)
    assert run_program("def simple_math_problem(): return 7") == "7"
    assert not signals


def test_text_without_a_program_is_wrong():
    assert extract_program("The answer is 5.") is None
    assert not is_correct(None, "5")


@pytest.mark.parametrize("recipe", ["mdlm", "ar"])
def test_requests_score_together_as_they_do_alone(recipe):
    generator = np.random.default_rng(0)
    network = oracle.random_network(causal=recipe == "ar", length=8)
    scorer = scorer_for(recipe, network, draws=5, rows_at_once=7)
    requests = [
        Request(*(generator.integers(10, size=generator.integers(n)).tolist() for n in (4, 9)))
        for _ in range(40)
    ]
    requests += [Request([4], [token]) for token in range(10)]
    alone, greedy = zip(*(score_of(scorer, *request) for request in requests), strict=True)
    assert scorer.log_likelihoods(requests) == pytest.approx(alone, rel=1e-6)
    assert tuple(score.is_greedy for score in scorer.scores(requests)) == greedy
    assert list(greedy[-10:]) == [score == max(alone[-10:]) for score in alone[-10:]]


@pytest.mark.slow
def test_the_judge_scores_texts_together_as_it_does_alone():
    from_hub("distilgpt2", "config.json")
    judge = load_judge("distilgpt2", torch.device("cpu"))
    texts = ["A", "", "The cat sat on the mat, and slept.", "One<|endoftext|>two<|endoftext|>"]
    for measure in (judge.scores, judge.features):
        alone = [measure([text], 99)[0] for text in texts]
        np.testing.assert_allclose(measure(texts, 99), alone, rtol=1e-4, atol=1e-4)


def test_an_ar_run_judges_by_its_own_likelihood(trained):
    run = trained("ar")
    model = pretrain.load(run, "cpu")
    eos = model.config.tokenizer.eos
    ids = torch.tensor([eos, *model.vocabulary.encode("the value").tolist()])
    f = oracle.probabilities(model.network, Inputs(ids[None], None, None), 1)[0]
    expected = -f[range(len(ids) - 1), ids[1:]].log().sum().item()
    judge = load_judge(str(run), torch.device("cpu"))
    scores = judge.scores([model.vocabulary.decode(ids.tolist()), "a longer text than that"], 16)
    assert scores[0] == (pytest.approx(expected, rel=1e-5), len(ids) - 1)
    with pytest.raises(UserError, match="not a causal model"):
        load_judge(str(trained("mdlm")), torch.device("cpu"))
