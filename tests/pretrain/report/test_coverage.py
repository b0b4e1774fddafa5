"""How often the verdict's 95% interval holds the true gap, on real splits with simulated losses."""

import numpy as np
import pytest

import data_pipeline
from pretrain.data.batches import Corpus
from pretrain.evaluation.held_out import document_groups, validation_rows
from pretrain.report.comparisons import difference_over_blocks
from tests.support import stored_ids, write_jsonl

TRIALS = 600
LENGTH = 16
# The layout, the number of documents, and their typical length in characters.
SPLITS = {
    "small": ("packed", 6, 200),
    "small, of short documents": ("packed", 30, 25),
    "small, padded": ("padded", 60, 15),
    "large": ("packed", 600, 150),
    "large, of long documents": ("packed", 12, 6000),
}


@pytest.fixture(scope="module", params=SPLITS)
def split(request, tmp_path_factory, prose, tokenizer):
    """For each scored row: its block, its place in the split, and its tokens by document."""
    layout, count, typical = SPLITS[request.param]
    folder = tmp_path_factory.mktemp("split")
    ends = np.random.default_rng(0).lognormal(np.log(typical), 0.8, count).astype(int).cumsum()
    texts = [f"{n} {prose[a:b]}" for n, (a, b) in enumerate(zip([0, *ends], ends, strict=False))]
    source = write_jsonl(folder / "in.jsonl", texts)
    data_pipeline.prepare([source], folder / "data", tokenizer, val_fraction=1, layout=layout)
    lengths = np.array([len(ids) for ids in stored_ids(folder / "data", ["validation"])])
    rows, numbers = validation_rows(Corpus([folder / "data"], [], LENGTH, False), most=2048)
    places = rows.places(numbers)[:, 1]
    if layout == "padded":
        tokens = np.diag(np.minimum(lengths, LENGTH - 1))[places]
    else:
        owners = np.repeat(np.arange(count), lengths)[: len(rows) * (LENGTH - 2)]
        windows = owners.reshape(-1, LENGTH - 2)[places]
        tokens = np.array([np.bincount(window, minlength=count) for window in windows])
    assert (len(rows) < 100) == request.param.startswith("small")
    return document_groups(rows, numbers), places, tokens


@pytest.mark.parametrize("seeds", [(1, 1), (3, 3), (1, 3)])
def test_the_interval_holds_the_true_gap(split, seeds):
    """The gap varies with the document, the row and the draw of the noise, and is 0 on average.

    With one seed each, the claim is about those two models, so there the seeds add nothing.
    """
    blocks, places, tokens = split
    random = np.random.default_rng(1)
    by_row = tokens.sum(1)
    gaps = random.normal(0, 0.1, (TRIALS, tokens.shape[1])) @ tokens.T
    gaps += by_row * random.normal(0, 0.05, (TRIALS, places.max() + 1))[:, places]
    gaps += by_row * random.normal(0, 0.1, gaps.shape)
    block_tokens = np.bincount(blocks, by_row)
    seed_spread = 0.02 if max(seeds) > 1 else 0
    found = []
    for gap in gaps:
        ours, theirs = (random.normal(0, seed_spread, (n, 1)) * block_tokens for n in seeds)
        found.append(difference_over_blocks(ours + np.bincount(blocks, gap), theirs, block_tokens))
    values, margins = np.array(found, float).T
    assert np.mean(abs(values) <= margins) >= 0.9
    # Nor is it merely wide.
    assert np.median(margins) < 4 * values.std()
