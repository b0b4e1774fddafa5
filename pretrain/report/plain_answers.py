"""What the demo found, in a few lines for a newcomer. The report has the tables behind them."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from pretrain.report import few_steps
from pretrain.report.groups import Group, Method, group_runs
from pretrain.report.intervals import CONFIDENCE, Difference, difference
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


def plain_answers(text_runs: Sequence[Path], chains_runs: Sequence[Path]) -> str:
    text, chains = (_group(runs) for runs in (text_runs, chains_runs))
    note = (
        "NLL is how surprised a model is by held-out data, in nats a token; lower is better. The "
        f"models of a question had equal training FLOPs. ± gives a {CONFIDENCE:.0%} interval."
    )
    answers = (_best_method(text), _best_sampler(text), _what_loops_do(chains))
    return "\n\n".join([*("\n".join(lines) for lines in answers), textwrap.fill(note, 100)])


def _group(paths: Sequence[Path]) -> Group:
    (group,) = group_runs(find_runs(paths).runs, imported=[], baseline=None, ignoring=[])
    return group


def _line(words: str, figures: str) -> str:
    return f"    {words:<58}{figures}"


def _verdict(winner: str, gap: Difference) -> str:
    claim = "wins" if gap.resolved else "leads, but that may be chance"
    margin = "" if gap.margin is None else f" ± {gap.margin:.3f}"
    return f"  {winner} {claim}: its NLL is {-gap.value:.3f}{margin} below the next one's."


def _name(method: Method) -> str:
    return _WORDS.get(method.label, method.label)


def _best_method(group: Group) -> Iterator[str]:
    best, second, *_ = group.contenders
    yield "Which diffusion method learns text best?"
    yield _verdict(best.label, difference(best, second))
    for method in group.contenders:
        yield _line(_name(method), f"NLL {method.val_nll:.2f}")
    if bigram := group.control("bigram_nll"):
        yield _line("for scale, a table of token pairs", f"NLL {bigram:.2f}")
    for method in group.references:
        yield _line("for scale, next-token prediction (ar)", f"NLL {method.val_nll:.2f}")


def _best_sampler(group: Group) -> Iterator[str]:
    contest = few_steps.first_contest(group)
    best, second, *_ = contest.entries
    yield f"Which method and order write the best text in {contest.limit}?"
    yield _verdict(f"{best.method.label} with {best.sampler}", best.minus(second))
    for entry in contest.entries:
        words = f"{entry.method.label}, tokens revealed {_WORDS.get(entry.sampler, entry.sampler)}"
        yield _line(words, f"NLL {entry.nll.value:.2f}")


def _what_loops_do(group: Group) -> Iterator[str]:
    best, second, *_ = group.contenders
    yield "Do loops help to run a little program, where each value needs the one before it?"
    yield _verdict(f'"{_name(best)}"', difference(best, second))
    for method in group.contenders:
        depth = method.runs[0].recipe.loop.max
        results = (result for _, result in method.results("chains"))
        shares = [each["accuracy"] for each in results if each["protocol"]["loops"] == depth]
        right = [f"{share:.0%} of the values right" for share in shares[:1]]
        yield _line(_name(method), ", ".join([f"NLL {method.val_nll:.2f}", *right]))
