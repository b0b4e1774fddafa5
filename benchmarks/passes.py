"""MDLM's forward and backward pass: ours, the dense baseline, and transformers' ModernBERT.

Usage: python benchmarks/passes.py --size 170m --set batch.size=2 [RUN FLAGS]

All get the same rows, half of them masked, with dropout off. ModernBERT has the same FLOPs a token:
global attention in every layer, a gated MLP of 8d/3, and sparse prediction. All have our commands'
malloc setting. On a GPU, all are compiled.
"""

import argparse
from collections.abc import Callable
from functools import partial

import dense
import numpy as np
import torch
from contest import race

from pretrain.cli.flags import add_run_flags, run_flags
from pretrain.device import default_device
from pretrain.network.config import NetworkConfig
from pretrain.network.inputs import Inputs, to_device
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.interface import Denoiser, Scored, TokenPrediction
from pretrain.planning.plan import ASSUMED_VOCAB
from pretrain.recipe.resolve import resolve

Work = Callable[[], float]

NOT_SCORED = -100  # The label that transformers leaves out of the loss.


def configured(options: argparse.Namespace) -> tuple[NetworkConfig, int]:
    """Return the network's shape without dropout, and the rows of its batch."""
    options.assignments += ["model.dropout=0"]
    recipe, _ = resolve(run_flags(options))
    vocab = recipe.model.vocab or ASSUMED_VOCAB
    return recipe.network(vocab, mask_id=vocab - 1), recipe.batch.size


def random_network(config: NetworkConfig) -> LoopedTransformer:
    """Make a network with no weight at zero, as after some training."""
    torch.manual_seed(0)
    network = LoopedTransformer(config)
    for parameter in network.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.02)
    return network.to(default_device())


def _rows(config: NetworkConfig, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return x_t, x_0 and t, with the times spread evenly."""
    random = np.random.default_rng(0)
    t = (np.arange(rows) + 0.5) / rows
    x0 = random.integers(config.vocab - 1, size=(rows, config.length))
    masked = random.random(x0.shape) < t[:, None]
    xt = np.where(masked, config.mask_id, x0)
    return xt, x0, t


def _rows_on_device(config: NetworkConfig, rows: int) -> list[torch.Tensor]:
    return [torch.from_numpy(array).to(default_device()) for array in _rows(config, rows)]


def _passes(module: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Work:
    def work() -> float:
        module.zero_grad()
        value = loss()
        value.backward()
        return value.item()

    return work


def ours(config: NetworkConfig, rows: int) -> Work:
    network = random_network(config)
    xt, x0, t = _rows(config, rows)
    device = default_device()
    if device.type == "cuda":
        network.bfloat16().compile_passes()
    inputs = Inputs.of(xt, attended=None)
    scored = Scored.of(where=xt != x0, weights=1 / t, tokens=x0)
    example = to_device(TokenPrediction(inputs, scored), device)

    def loss() -> torch.Tensor:
        denoiser = Denoiser(network, loops=1)
        return example.loss(denoiser).total / x0.size

    return _passes(network, loss)


def baseline(config: NetworkConfig, rows: int) -> Work:
    network = random_network(config)
    xt, x0, t = _rows_on_device(config, rows)

    dense_loss = torch.compile(dense.loss, disable=not xt.is_cuda)

    def loss() -> torch.Tensor:
        return dense_loss(network, xt=xt, x0=x0, t=t.float()) / x0.numel()

    return _passes(network, loss)


def modern_bert(config: NetworkConfig, rows: int) -> Work:
    from transformers import ModernBertConfig, ModernBertForMaskedLM

    shape = ModernBertConfig(
        vocab_size=config.vocab,
        hidden_size=config.width,
        intermediate_size=2 * config.mlp_width // 3,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        global_attn_every_n_layers=1,
        sparse_prediction=True,
        tie_word_embeddings=False,
        attn_implementation="sdpa",
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
        cls_token_id=None,
        sep_token_id=None,
    )
    model = ModernBertForMaskedLM(shape).to(default_device())
    xt, x0, _ = _rows_on_device(config, rows)
    model.compile(disable=not xt.is_cuda)
    labels = x0.masked_fill(xt == x0, NOT_SCORED)

    def loss() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=xt.is_cuda):
            return model(input_ids=xt, labels=labels).loss

    return _passes(model, loss)


CONTENDERS = {"dense": baseline, "modernbert": modern_bert}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    parser.add_argument("--against", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    config, rows = configured(options)
    print(f"{config.layers} x {config.width}, {rows} rows of {config.length}, V = {config.vocab}")
    contenders = {"ours": partial(ours, config, rows)}
    for name in options.against:
        contenders[name] = partial(CONTENDERS[name], config, rows)
    results = race(contenders, options.turns)
    own = results["ours"]
    if "dense" in results and not np.isclose(own.value, results["dense"].value, rtol=2e-3):
        raise SystemExit(f"the losses differ: {own.value} and {results['dense'].value}")


if __name__ == "__main__":
    main()
