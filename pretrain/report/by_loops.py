"""A measure against the loop count at inference, with plain networks as level lines."""

from collections.abc import Iterator, Sequence

from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.results import Labelled, by_protocol, by_run
from pretrain.report.seeds import error_key

# For each task: its measure's key, and the axis label.
MEASURES = {"nll": ("nll", "NLL (nats a token)"), "sudoku": ("solved", "share of puzzles solved")}


def loop_plots(task: str, results: Sequence[Labelled]) -> Iterator[Plot]:
    key, measure = MEASURES[task]
    for members in by_protocol(
        [pair for pair in results if pair[1]["protocol"]["adaptive"] is None]
    ):
        counts = sorted({result["protocol"]["loops"] for _, result in members})
        if len(counts) < 2:
            continue
        curves = []
        for colour, (label, own) in enumerate(by_run(members).items()):
            at = {result["protocol"]["loops"]: result for result in own}
            x = sorted(at)
            y, errors = ([at[s][name] or 0.0 for s in x] for name in (key, error_key(key)))
            if x == [1]:
                curves.append(Curve(label, colour, [1, counts[-1]], y * 2, main=False))
            else:
                curves.append(Curve(label, colour, x, y, errors))
        png = line_plot(curves, xlabel="loops at inference (S)", ylabel=measure)
        yield Plot(f"{task}-by-loops", f"{task}: {measure} by loop count", png)
