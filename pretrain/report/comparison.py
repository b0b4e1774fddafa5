"""The report of a comparison: a table, a sample from each model, and NLL against FLOPs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_pipeline.console import printable
from data_pipeline.stored import write_bytes
from pretrain.batches import Corpus, Rows
from pretrain.model import load
from pretrain.recipe.resolve import read_resolved
from pretrain.report.plots import nll_curves, save_plot, text_plot
from pretrain.report.tables import text_table
from pretrain.run_folder import RunFolder
from pretrain.sampling.prompts import token_entropy

SAMPLES = 16
SAMPLING_STEPS = 64
SHOWN_CHARACTERS = 400


def write_report(folders: Sequence[RunFolder], out: Path) -> str:
    """Write comparison.txt and nll.png into `out`, and return the text."""
    rows, samples = [], []
    for folder in folders:
        summary = folder.summary()
        drawn = load(folder.path).generate(SAMPLES, steps=SAMPLING_STEPS)
        samples.append(
            f"{summary['name']} (entropy {drawn[0].entropy:.2f}):\n    "
            + printable(drawn[0].text[:SHOWN_CHARACTERS]).replace("\n", "\n    ")
        )
        run = [
            summary["name"],
            f"{summary['flops']:.5g}",
            f"{summary['steps']:,}",
            f"{summary['tokens']:,}",
        ]
        entropy = f"{np.mean([sample.entropy for sample in drawn]):.2f}"
        for loops, nll in reversed(summary["val_nll_by_loops"].items()):
            bound = "<= " if summary["val_nll_is_bound"] else ""
            inference = f"{summary['inference_flops_by_loops'][loops]:.3g}"
            rows.append([*run, loops, f"{bound}{nll:.3f}", inference, entropy])
            run, entropy = [""] * len(run), ""
    first, curves = folders[0].summary(), nll_curves(folders)
    headings = ["recipe", "FLOPs", "steps", "tokens", "S", "val NLL", "FLOPs/token", "entropy"]
    notes = (
        f"Budget: {first['budget_flops']:.5g} FLOPs ({first['convention']}). One seed, so small "
        "differences may be chance.\n"
        f'val NLL: nats a token, "<=" marks a bound. Unigram: {first["unigram_nll"]:.3f}.\n'
        "FLOPs/token: one forward pass at that S.\n"
        f"entropy: mean of {SAMPLES} float64 samples ({SAMPLING_STEPS} steps for diffusion). "
        f"The data has {_data_entropy(folders[0]):.2f}."
    )
    save_plot(curves, first["unigram_nll"], out / "nll.png")
    parts = [*samples, text_plot(curves), text_table(headings, rows), notes]
    text = "\n\n".join([*parts, f"The plot is in {out / 'nll.png'}"])
    write_bytes(out / "comparison.txt", f"{text}\n".encode())
    return text


def _data_entropy(folder: RunFolder) -> float:
    recipe = read_resolved(folder.recipe_file)
    folders = [Path(path) for path in folder.summary()["data"]]
    corpus = Corpus(folders, recipe.data.weights, recipe.model.length, recipe.data.score_frame)
    rows = Rows(corpus, "validation", 0).read(np.arange(256)).x0
    return float(np.mean([token_entropy(row) for row in rows]))
