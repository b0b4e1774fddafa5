"""The three answers that `pretrain demo` ends with."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from pretrain.report.comparisons import CONFIDENCE, Comparison, Difference, compare_runs
from pretrain.report.evaluations import Result, final_results
from pretrain.report.few_steps import Contest, FewSteps
from pretrain.report.runs import find_runs

_WORDS = {
    "mdlm": "plain masked diffusion (mdlm)",
    "loopmdm": "looped layers (loopmdm)",
    "mcdlm": "consistency training (mcdlm)",
    "chains": "2 layers, one of them looped",
    "chains-deep": "7 layers, at the loops' cost",
    "chains-plain": "2 layers, without loops",
    "ancestral": "in random order (ancestral)",
    "spread": "evenly spread (spread)",
}


def demo_answers(text_runs: Sequence[Path], chains_runs: Sequence[Path]) -> str:
    """Say what the demo found, in a few lines for a newcomer."""
    (text,) = compare_runs(find_runs(text_runs).runs)
    (chains,) = compare_runs(find_runs(chains_runs).runs)
    few_steps, *_ = FewSteps.all_of(text, final_results(text.ranking))
    accuracies = [each for each in final_results(chains.ranking) if each.first.task == "chains"]
    answers = (
        _best_method(text),
        _best_sampler(next(few_steps.contests())),
        _what_loops_do(chains, accuracies),
    )
    note = (
        "NLL is how surprised a model is by held-out data, in nats a token; lower is better. The "
        f"models of a question had equal training FLOPs. ± gives a {CONFIDENCE:.0%} interval."
    )
    return "\n\n".join([*("\n".join(lines) for lines in answers), textwrap.fill(note, 100)])


def _words(name: str) -> str:
    return _WORDS.get(name, name)


def _line(words: str, nll: float) -> str:
    return f"    {words:<58}NLL {nll:.2f}"


def _verdict(winner: str, gap: Difference) -> str:
    claim = "wins" if gap.resolved else "leads, but that may be chance"
    margin = "" if gap.margin is None else f" ± {gap.margin:.3f}"
    return f"  {winner} {claim}: its NLL is {-gap.value:.3f}{margin} below the next one's."


def _best_method(comparison: Comparison) -> Iterator[str]:
    best, second, *_ = comparison.contenders
    yield "Which diffusion method learns text best?"
    yield _verdict(best.label, best.minus(second))
    for method in comparison.contenders:
        yield _line(_words(method.label), method.val_nll)
    if bigram := comparison.control("bigram_nll"):
        yield _line("for scale, a table of token pairs", bigram)
    for method in comparison.references:
        yield _line("for scale, next-token prediction (ar)", method.val_nll)


def _best_sampler(contest: Contest) -> Iterator[str]:
    best, second, *_ = contest.results
    yield f"Which method and order write the best text in {contest.limit}?"
    yield _verdict(f"{best.method} with {best.first.settings.sampler}", best.minus(second))
    for result in contest.results:
        order = _words(str(result.first.settings.sampler))
        yield _line(f"{result.method}, tokens revealed {order}", result.figure("nll").value)


def _what_loops_do(comparison: Comparison, accuracies: Sequence[Result]) -> Iterator[str]:
    best, second, *_ = comparison.contenders
    yield "Do loops help to run a little program, where each value needs the one before it?"
    yield _verdict(f'"{_words(best.label)}"', best.minus(second))
    right = {
        result.method: f", {result.figure('accuracy').value:.0%} of the values right"
        for result in accuracies
        if result.settings["loops"] == result.trained_loops
    }
    for method in comparison.contenders:
        yield _line(_words(method.label), method.val_nll) + right.get(method.label, "")
