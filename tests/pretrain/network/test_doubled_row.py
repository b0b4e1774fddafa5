"""The network is shown the clean row, so above all no token of it may leak."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from pretrain.flops import Accountant, Passes
from pretrain.network import doubled_row
from pretrain.network.attention import KeyValueCache
from pretrain.network.config import CAUSAL, FULL, Pattern
from pretrain.network.inputs import Inputs
from pretrain.network.loop import AdaptiveStop
from pretrain.training.tools.contract import counted_flops
from tests.oracle import random_network

LENGTH, SIZE = 11, 3
BLOCKS = Pattern("blocks", SIZE)
GENERATOR = torch.Generator().manual_seed(0)
CLEAN = torch.randint(4, (3, LENGTH), generator=GENERATOR)
NOISY = CLEAN.masked_fill(torch.rand(CLEAN.shape, generator=GENERATOR) < 0.5, 10)
SIGMA = torch.rand(3, 4, generator=GENERATOR).repeat_interleave(SIZE, 1)[:, :LENGTH].double()
TEXT = torch.arange(LENGTH) < torch.tensor([[11], [7], [5]])
SHAPES = [
    {},
    {"shift_outputs": True},
    {"shift_outputs": True, "loop_start": 2, "injection": True, "loop_gate": True},
    {"loop_add_input": True, "loop_norm": True},
    {"time_conditioning": True, "heads": 4, "kv_heads": 2},
    {"document_edge": 0, "block": "gpt2", "positions": "absolute", "length": LENGTH},
    {"document_edge": 0, "shift_outputs": True},
]


@pytest.fixture(autouse=True)
def _several_stretches(monkeypatch):
    monkeypatch.setattr(doubled_row, "_STRETCH", 7)


@pytest.mark.parametrize("segments", [None, TEXT])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_block_reads_the_earlier_clean_tokens_and_no_others(shape, segments):
    network = random_network(pattern=BLOCKS, **shape)

    def states(noisy, clean):
        return network(Inputs(noisy, clean=clean, sigma=SIGMA, attended=segments), loops=3)

    before = states(NOISY, CLEAN)
    for start in range(0, LENGTH, SIZE):
        is_earlier = torch.arange(LENGTH) < start
        own = torch.arange(LENGTH) // SIZE == start // SIZE
        other_noise = torch.where(own, NOISY, (NOISY + 1) % 10)
        after = states(other_noise, torch.where(is_earlier, CLEAN, (CLEAN + 1) % 4))
        assert torch.equal(after[:, own], before[:, own])
        if start:
            assert not torch.equal(states(NOISY, CLEAN + 4 * is_earlier)[0, own], before[0, own])


@pytest.mark.parametrize("shape", SHAPES)
def test_each_block_gets_the_states_of_a_plain_pass_over_its_clean_prefix(shape):
    network = random_network(pattern=BLOCKS, **shape)
    together = network(Inputs(NOISY, clean=CLEAN, sigma=SIGMA), loops=2)
    for start in range(0, LENGTH, SIZE):
        own = slice(start, start + SIZE)
        row = torch.cat([CLEAN[:, :start], NOISY[:, own]], dim=1)
        sigma = torch.cat([0 * SIGMA[:, :start], SIGMA[:, own]], dim=1)
        torch.testing.assert_close(
            together[:, own], network(Inputs(row, sigma=sigma), loops=2)[:, own]
        )
    chosen = (NOISY == 10).flatten().nonzero()[:, 0]
    found = network(Inputs(NOISY, clean=CLEAN, sigma=SIGMA), loops=2, output_positions=chosen)
    torch.testing.assert_close(found, together.flatten(0, 1)[chosen])


@pytest.mark.parametrize("shape", SHAPES)
def test_the_executed_flops_are_torchs(shape):
    network = random_network(pattern=BLOCKS, **shape | {"length": LENGTH})
    chosen = torch.arange(0, CLEAN.numel(), 2)

    def loss():
        states = network(Inputs(NOISY, clean=CLEAN, sigma=SIGMA), loops=2, output_positions=chosen)
        return (states @ network.output.weight.T).sum()

    declared = Accountant(network.config).executed(Passes(3), 2, projections=3 * len(chosen))
    assert declared == pytest.approx(counted_flops(loss, network), rel=0.005)


def test_adaptive_stopping_is_refused_because_it_would_see_ahead():
    with pytest.raises(ValueError, match="see ahead"):
        random_network(pattern=BLOCKS)(Inputs(NOISY, clean=CLEAN), loops=3, stop=AdaptiveStop(0.1))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gives_the_same_states():
    network = random_network(pattern=BLOCKS, heads=4, kv_heads=2).float()
    expected = network(Inputs(NOISY, clean=CLEAN))
    network.use_flex_attention = True
    masks = []
    network.loop.register_forward_pre_hook(lambda _, given: masks.append(given[1].attention_mask))
    with torch.compiler.set_stance(force_backend="eager"):
        found = network(Inputs(NOISY, clean=CLEAN))
    assert masks[0].flex is not None
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("length", "size"), [(11, 3), (300, 4), (512, 128)])
def test_the_flex_masks_have_the_tiles_of_torchs_own(length, size):
    for ours in doubled_row._flex_masks(length, Pattern("blocks", size), CLEAN.device):
        theirs = create_block_mask(ours.mask_mod, None, None, *ours.seq_lengths, device="cpu")
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
            assert torch.equal(getattr(ours, name), getattr(theirs, name))


def test_a_long_row_keeps_linear_memory_and_has_the_same_gradients(
    monkeypatch,
):
    network = random_network(pattern=BLOCKS).train()

    def kept_bytes_and_gradient(length):
        row = torch.arange(length)[None] % 10
        kept = {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = network(Inputs(row, clean=row.flip(1))).square().sum()
        return sum(kept.values()), torch.autograd.grad(loss, network.embedding.weight)

    short, gradient = kept_bytes_and_gradient(48)
    assert kept_bytes_and_gradient(192)[0] < 4 * short
    monkeypatch.setattr(doubled_row, "MOST_KEPT_STRETCHES", 100)
    torch.testing.assert_close(gradient, kept_bytes_and_gradient(48)[1])


@pytest.mark.parametrize("pattern", [FULL, CAUSAL])
def test_within_documents_each_has_the_states_that_it_has_alone(pattern):
    network = random_network(pattern=pattern, document_edge=0)
    row = torch.tensor([[0, 3, 4, 0, 5, 10, 6, 0, 7]])
    together = network(Inputs(row), loops=2)
    for document in (slice(3), slice(3, 7), slice(7, 9)):
        torch.testing.assert_close(
            together[:, document], network(Inputs(row[:, document]), loops=2)
        )
    if pattern.is_causal:
        cache = KeyValueCache(9)
        parts = [
            network(Inputs(part), loops=2, cache=cache)
            for part in row.split([2, 1, 3, 1, 2], dim=1)
        ]
        torch.testing.assert_close(torch.cat(parts, dim=1), together)
