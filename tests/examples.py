"""Objectives, batches and training examples, for the tests of the maths."""

import numpy as np
import torch

from data_pipeline.manifest import TokenizerInfo
from pretrain.data.batches import Batch, Rows
from pretrain.draws import Draws
from pretrain.objectives.interface import Denoiser, Moment
from pretrain.recipe.resolve import RunFlags, resolve
from tests import oracle


def batch_of(x0, vocab=11):
    x0 = np.array(x0)
    tokenizer = TokenizerInfo(
        file="", fingerprint="", vocab_size=vocab, mask_id=vocab - 1, eos_id=0
    )
    return Batch(x0, np.ones(x0.shape, bool), np.zeros(x0.shape, bool), None, tokenizer)


def objective_of(recipe, *settings):
    return resolve(RunFlags(recipe, assignments=[f"objective.{s}" for s in settings]))[0].objective


def example_of(plan, moment, rows=None):
    size = plan.recipe.batch.size
    rows = np.arange(size) if rows is None else rows
    batch = Rows(plan.corpus, "train", 0).read(rows)
    return batch, plan.recipe.objective.example(batch, Draws(0, 1, rows, size), moment)


def networks(plan):
    target = oracle.random_network(plan.network, seed=1).requires_grad_(False)
    return oracle.random_network(plan.network), target


def assert_fused_is_dense(plan, progress):
    moment, (network, target) = Moment(progress, 0.5), networks(plan)
    batch, example = example_of(plan, moment)
    fused = example.loss(Denoiser(network, 2), Denoiser(target, 2)).total
    dense = oracle.dense_loss(plan.recipe.objective, batch, example, moment, network, target, 2)
    # The oracle recovers t from the float32 sigma.
    torch.testing.assert_close(fused, dense, rtol=1e-5, atol=0)
    leaves = list(network.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(fused, leaves), torch.autograd.grad(dense, leaves), rtol=1e-4, atol=1e-4
    )
