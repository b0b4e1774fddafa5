"""The memory that the fused loss adds to its input, at one batch and at ten times that.

Usage: python benchmarks/loss_memory.py --size 170m --set batch.size=2 [RUN FLAGS]
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from contest import race
from passes import configured

from pretrain.cli.run_flags import add_run_flags
from pretrain.device import default_device, peak_memory_bytes
from pretrain.losses.divergences import CrossEntropy
from pretrain.losses.fused import Term, fused_loss
from pretrain.network.config import NetworkConfig
from pretrain.network.vocabulary_head import VocabularyHead


def loss(config: NetworkConfig, rows: int) -> Callable[[], int]:
    """Every second position is scored. The work returns how far it raised the peak."""
    device = default_device()
    with device:
        head = VocabularyHead(replace(config, tie_embeddings=False), embedding=torch.zeros(0))
        hidden = torch.randn(rows, config.length, config.width, requires_grad=True)
        positions = torch.arange(0, rows * config.length, 2)
        weights = torch.ones(len(positions))
    targets = positions % config.mask_id
    term = Term(positions=positions, weights=weights, loss=CrossEntropy(targets))

    def work() -> int:
        before = peak_memory_bytes(device)
        fused_loss(head, hidden, [term]).total.backward()
        return peak_memory_bytes(device) - before

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    config, rows = configured(parser.parse_args())
    batches = {f"{count} rows": count for count in (rows, 10 * rows)}
    contenders = {name: partial(loss, config, count) for name, count in batches.items()}
    results = race(contenders, turns=1, warm_up=False)
    for name, count in batches.items():
        dense_bytes = 4 * count * config.length * config.vocab
        print(
            f"{name:>9}: the loss takes {results[name].value / 1e9:.2f} GB; one float32 tensor of "
            f"dense logits would take {dense_bytes / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main()
