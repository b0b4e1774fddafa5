import itertools
import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from pretrain.network.attention import KeyValueCache, apply_rotary, rotation
from pretrain.network.config import CAUSAL, FULL, NetworkConfig
from pretrain.network.inputs import Inputs
from pretrain.network.loop import AdaptiveStop
from pretrain.network.transformer import LoopedTransformer, count_parameters, frozen_network
from tests.oracle import random_network

IDS = torch.randint(11, (2, 6), generator=torch.Generator().manual_seed(0))
AUTHORS = {"loop_add_input": True, "loop_norm": True}
PAPER = NetworkConfig(vocab=50258, layers=12, width=768, heads=12, mlp_width=3072)
TINYGSM = NetworkConfig(
    151645, 14, 512, 8, 1536, "swiglu", tie_embeddings=True, attention_bias=True
)


@pytest.mark.parametrize(
    ("config", "published"),
    [
        (PAPER, 169_627_218),
        (replace(PAPER, loop_start=1, loop_layers=2), 169_627_218),
        (replace(PAPER, loop_add_input=True, loop_norm=True), 169_627_218 + 768),
        (replace(PAPER, vocab=30522), 139_292_986),
        (replace(PAPER, pattern=CAUSAL), 162_246_482),
        (TINYGSM, 125_395_968),
    ],
)
def test_parameter_counts_are_the_published_ones(config, published):
    assert count_parameters(config) == published


def plain_dit(w, ids, sigma, depths, heads=2):
    """The DiT of MDLM written out from its equations, through the blocks at `depths`.

    Among those, "h0" marks the head's output, "+" adds that, and "norm" is the loop's norm.
    """

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, x):
        centred = x - x.mean(-1, keepdim=True)
        return (
            w[f"{name}.weight"] * centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        )

    def rotary(x):
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[-2])[:, None] * 1e4 ** (-torch.arange(half).double() / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    angles = sigma[:, None] * 1e4 ** (-torch.arange(128).double() / 128)
    g = linear("noise_embedding.first", torch.cat([angles.cos(), angles.sin()], -1))
    g = F.silu(linear("noise_embedding.second", F.silu(g)))[:, None]
    h = w["embedding.weight"][ids]
    for depth in depths:
        if depth == "h0":
            h0 = h
        if isinstance(depth, str):
            h = h + h0 if depth == "+" else norm("loop_norm", h) if depth == "norm" else h
            continue
        block = f"blocks.{depth}"
        b1, s1, g1, b2, s2, g2 = linear(f"{block}.modulation", g).chunk(6, -1)
        qkv = linear(f"{block}.attention.qkv", norm(f"{block}.attention_norm", h) * (1 + s1) + b1)
        q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in qkv.chunk(3, -1))
        weights = (rotary(q) @ rotary(k).mT / math.sqrt(q.shape[-1])).softmax(-1)
        h = h + g1 * linear(f"{block}.attention.out", (weights @ v).transpose(1, 2).flatten(2))
        inner = linear(f"{block}.mlp.up", norm(f"{block}.mlp_norm", h) * (1 + s2) + b2)
        h = h + g2 * linear(f"{block}.mlp.down", F.gelu(inner, approximate="tanh"))
    shift, scale = linear("final_modulation", g).chunk(2, -1)
    return norm("final_norm", h) * (1 + scale) + shift


@pytest.mark.parametrize(
    ("start", "size", "loops", "depths"),
    [
        (0, 1, 1, [0, 1, 2]),
        (1, 2, 1, [0, 1, 2]),
        (1, 1, 3, [0, 1, 1, 1, 2]),
        (1, 2, 2, [0, 1, 2, 1, 2]),
        (0, 3, 2, [0, 1, 2, 0, 1, 2]),
    ],
)
@pytest.mark.parametrize("timed", [False, True])
def test_one_loop_is_the_plain_network_and_more_repeat_the_middle(
    start, size, loops, depths, timed
):
    network = random_network(loop_start=start, loop_layers=size, time_conditioning=timed)
    sigma = torch.tensor([0.3, 2.0]).double()
    expected = plain_dit(network.weights(), IDS, sigma * timed, depths)
    torch.testing.assert_close(network(Inputs(IDS, sigma=sigma), loops=loops), expected)


@pytest.mark.parametrize("loops", [0, 1, 6, 12])
@pytest.mark.parametrize("closing", [["+", "norm"], ["+"], ["norm"]])
def test_every_loop_adds_the_heads_output_and_then_normalises(closing, loops):
    rule = {"loop_add_input": "+" in closing, "loop_norm": "norm" in closing}
    network = random_network(layers=4, loop_layers=2, **rule)
    weights, pull = network.weights(), torch.randn(2, 6, 8).double()
    # S = 0 leaves out only the blocks.
    depths = [0, "h0", *([1, 2, *closing] * loops or closing), 3]
    results = (
        network(Inputs(IDS), loops=loops),
        plain_dit(weights, IDS, torch.zeros(2).double(), depths),
    )
    torch.testing.assert_close(*results)
    leaves = list(weights.values())
    torch.testing.assert_close(
        *(torch.autograd.grad(h, leaves, pull, materialize_grads=True) for h in results)
    )


def test_the_loops_norm_is_a_layer_norm_whatever_the_blocks_have():
    network = random_network(block="swiglu", **AUTHORS)
    with after_each_loop(network) as states:
        network(Inputs(IDS), loops=2)
    plain = torch.stack(states) / network.weights()["loop_norm.weight"]
    assert plain.mean(-1).abs().max() < 1e-9
    assert (plain.var(-1, correction=0) - 1).abs().max() < 1e-4


@pytest.mark.parametrize("positions", ["rotary", "learned", "sudoku"])
def test_unit_init_gives_the_input_and_the_logits_unit_variance(positions):
    torch.manual_seed(0)
    config = NetworkConfig(500, 1, 256, 2, 8, unit_init=True, length=81, positions=positions)
    network, inputs = LoopedTransformer(config), []
    network.loop.mid_blocks.register_forward_pre_hook(
        lambda _, arguments: inputs.append(arguments[0])
    )
    with torch.no_grad():
        logits = network.output.logits(network(Inputs(torch.randint(500, (4, 81)))))
    assert [x.var().item() for x in (*inputs, logits)] == pytest.approx([1, 1], rel=0.1)


def test_initial_weights_do_not_depend_on_the_loop_block():
    first, second = random_network(loop_start=0), random_network(loop_start=1, loop_layers=2)
    torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("block", ["dit", "swiglu"])
def test_padding_is_not_attended(block):
    network, attended = random_network(block=block), torch.arange(6).expand(2, 6) < 4
    padded = network(Inputs(IDS, attended=attended), loops=2)
    torch.testing.assert_close(padded[:, :4], network(Inputs(IDS[:, :4]), loops=2))


@pytest.mark.parametrize("block", ["dit", "swiglu"])
def test_cached_decoding_equals_one_causal_pass(block):
    network, cache = random_network(block=block, causal=True, **AUTHORS), KeyValueCache(6)
    parts = [network(Inputs(ids), loops=3, cache=cache) for ids in IDS.split([2, 1, 2, 1], dim=1)]
    torch.testing.assert_close(torch.cat(parts, 1), network(Inputs(IDS), loops=3))


@contextmanager
def after_each_loop(network):
    states = []
    with network.loop.loop_norm.register_forward_hook(lambda norm, given, h: states.append(h)):
        yield states


def test_embeddings_can_stand_in_for_ids_in_every_loop():
    network = random_network()
    with after_each_loop(network) as states:
        hidden = network(Inputs(network.embedding(IDS)), loops=3)
    torch.testing.assert_close(hidden, network(Inputs(IDS), loops=3))
    assert len(states) == 3


def test_an_unmodulated_block_still_learns_of_the_time():
    network = random_network(block="swiglu", time_conditioning=True)
    assert not torch.allclose(
        network(Inputs(IDS, sigma=torch.zeros(2))), network(Inputs(IDS, sigma=torch.ones(2)))
    )


def test_recomputed_activations_give_the_same_gradients_under_dropout():
    gradients = []
    for recompute in (False, True):
        network = random_network(dropout=0.3)
        if recompute:
            network.recompute_activations()
        network(Inputs(IDS), loops=3).square().sum().backward()
        gradients.append([parameter.grad for parameter in network.loop.mid_blocks.parameters()])
    torch.testing.assert_close(*gradients)


def test_half_precision_weights_keep_a_float32_residual_stream():
    network = random_network(**AUTHORS).bfloat16()
    with after_each_loop(network) as states:
        hidden = network(Inputs(IDS))
    assert [h.dtype for h in states] == [torch.float32]
    assert hidden.dtype == network.output.logits(hidden).dtype == torch.float32


def test_weights_load_strictly_and_stay_tied():
    source = random_network(block="swiglu", tie_embeddings=True)
    copy = frozen_network(source.config, torch.device("cpu"), torch.float64)
    copy.load_weights(source.weights())
    torch.testing.assert_close(
        copy.output.logits(copy(Inputs(IDS))), source.output.logits(source(Inputs(IDS)))
    )
    for change, message in [
        ({"layers": 2}, "has no tensor blocks.2"),
        ({"layers": 4}, "blocks.3.* is missing"),
        ({"vocab": 12}, "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            LoopedTransformer(replace(source.config, **change)).load_weights(source.weights())


@pytest.mark.parametrize("rule", [{}, {"mask_noise": True}, AUTHORS])
def test_adaptive_stopping_is_per_sequence_and_saves_the_work(rule):
    network = random_network(time_conditioning=True, **rule).eval()
    ids, sigma, rows_run = torch.randint(11, (12, 6)), 3 * torch.rand(12), []
    attended = torch.arange(6) < torch.randint(3, 7, (12, 1))
    hook = network.loop.mid_blocks.register_forward_hook(lambda _, __, h: rows_run.append(len(h)))
    stop = AdaptiveStop(0.3)
    hidden = network(Inputs(ids, attended=attended, sigma=sigma), loops=9, stop=stop)
    hook.remove()
    assert sum(rows_run) == stop.loops.sum() < 12 * 9
    assert len(set(stop.loops.tolist())) > 1
    for row, loops in enumerate(stop.loops.tolist()):
        given = Inputs(ids[[row]], attended[[row]], sigma[[row]])
        with after_each_loop(network) as states:
            alone = network(given, loops=loops)
        torch.testing.assert_close(hidden[[row]], alone)
        states = [h[attended[[row]]] for h in states]
        changes = [(b - a).norm() / b.norm() for a, b in itertools.pairwise(states)]
        assert [change < 0.3 for change in changes[:-1]] == [False] * (loops - 2)
        assert loops in (1, 9) or changes[-1] < 0.3


def test_mask_noise_reaches_only_masked_positions_at_the_mask_embeddings_scale():
    network, ids, seen = (
        random_network(mask_noise=True, loop_start=0),
        torch.tensor([[3, 10]]).repeat(4000, 1),
        [],
    )
    network.loop.mid_blocks["0"].register_forward_pre_hook(
        lambda _, arguments: seen.append(arguments[0])
    )
    network(Inputs(ids))
    noise = (seen[0] - network.embedding(ids)).detach()
    assert not noise[:, 0].any()
    assert noise[:, 1].std() == pytest.approx(
        network.embedding.weight[10].square().mean().sqrt().item(), rel=0.02
    )


def test_sudoku_cells_share_their_row_column_and_box_vectors():
    positions = random_network(positions="sudoku", length=81, width=28, heads=1).positions
    positions.weight.data = torch.eye(27, 28).double()
    marks = positions(torch.zeros(1, 81, 28).double(), torch.arange(81))[0]
    assert marks[41].nonzero()[:, 0].tolist() == [4, 9 + 5, 18 + 4]
    assert ((marks @ marks.T > 0).sum(1) == 21).all()


@pytest.mark.parametrize("timed", [False, True])
def test_gradients_are_those_of_the_plain_formula(timed):
    network, sigma = random_network(time_conditioning=timed), torch.tensor([0.3, 2.0]).double()
    weights, pull = network.weights(), torch.randn(2, 6, 8).double()
    leaves = [weight for name, weight in weights.items() if not name.startswith("output")]
    results = (
        network(Inputs(IDS, sigma=sigma), loops=2),
        plain_dit(weights, IDS, sigma * timed, [0, 1, 1, 2]),
    )
    torch.testing.assert_close(*(torch.autograd.grad(h, leaves, pull) for h in results))


@pytest.mark.parametrize(
    "shape", [{}, {"block": "swiglu"}, {"loop_layers": 2}, {"time_conditioning": True}]
)
@pytest.mark.parametrize("positions", [[], [7], [11, 0, 3, 3]])
def test_output_positions_get_the_states_and_gradients_of_a_whole_pass(shape, positions):
    network, chosen = random_network(**shape), torch.tensor(positions, dtype=torch.int64)
    inputs = Inputs(IDS, sigma=torch.tensor([0.3, 2.0]))
    whole = network(inputs, loops=2).flatten(0, 1)
    results = network(inputs, loops=2, output_positions=chosen), whole[chosen]
    torch.testing.assert_close(*results)
    leaves = [weight for name, weight in network.weights().items() if not name.startswith("output")]
    torch.testing.assert_close(*(torch.autograd.grad(h.square().sum(), leaves) for h in results))


def test_injection_averages_the_heads_output_into_each_later_loop():
    network, seen = random_network(injection=True), []
    network.loop.mid_blocks["1"].register_forward_hook(
        lambda _, given, h: seen.append((given[0], h))
    )
    fixed = network(Inputs(IDS), loops=3)
    (h0, h1), (second, h2), (third, _) = seen
    torch.testing.assert_close((second, third), ((h1 + h0) / 2, (h2 + h0) / 2))
    torch.testing.assert_close(network(Inputs(IDS), loops=3, stop=AdaptiveStop(1e-9)), fixed)


@torch.no_grad()
@pytest.mark.parametrize("rule", [{}, {"injection": True}, AUTHORS])
def test_a_gate_takes_the_network_from_the_plain_one_to_whole_loops(rule):
    gated, whole, plain = (random_network(**own) for own in (rule | {"loop_gate": True}, rule, {}))
    torch.testing.assert_close(
        gated(Inputs(IDS), loops=3, stop=AdaptiveStop(1e-9)), gated(Inputs(IDS), loops=3)
    )
    for other in (whole, plain):
        other.load_weights({name: gated.weights()[name] for name in other.weights()})
    for loops in (1, 3):
        gated.loop.loop_gate.zero_()
        assert torch.equal(gated(Inputs(IDS), loops=loops), plain(Inputs(IDS)))
        gated.loop.loop_gate.fill_(1)
        assert torch.equal(gated(Inputs(IDS), loops=loops), whole(Inputs(IDS), loops=loops))


def test_only_a_pass_that_loops_trains_the_gate():
    network = random_network(loop_gate=True, **AUTHORS)
    once, twice = (
        torch.autograd.grad(
            network(Inputs(IDS), loops=loops).square().sum(), network.loop.loop_gate
        )[0]
        for loops in (1, 2)
    )
    assert (once.any(), twice.all()) == (False, True)


def test_no_loops_is_the_network_without_its_looped_block():
    network, shorter = random_network(), random_network(layers=2)
    kept = {n.replace(".2.", ".1."): w for n, w in network.weights().items() if ".1." not in n}
    shorter.load_weights(kept)
    torch.testing.assert_close(network(Inputs(IDS), loops=0), shorter(Inputs(IDS)))


@torch.no_grad()
@pytest.mark.parametrize("qk_norm", [False, True])
def test_qk_norm_makes_attention_ignore_the_size_of_queries_and_keys(qk_norm):
    network = random_network(qk_norm=qk_norm)
    before = network(Inputs(IDS))
    network.weights()["blocks.0.attention.qkv.weight"][:16] *= 5
    assert torch.allclose(network(Inputs(IDS)), before, atol=1e-3) == qk_norm


@pytest.mark.parametrize(
    ("pattern", "offsets"), [(FULL, [1, -1, 2, -2]), (CAUSAL, [-1, -2, -3, -4])]
)
def test_each_head_starts_at_its_own_neighbour(pattern, offsets):
    config = NetworkConfig(
        11, 1, 64, 4, 8, pattern=pattern, attention_bias=True, neighbour_init=True
    )
    x = torch.zeros(1, 20, 64)
    attention = LoopedTransformer(config).loop.mid_blocks["0"].attention
    rotary = rotation(torch.arange(20)[None], config.layer_shape, like=x)
    q, k = (apply_rotary(each, rotary).transpose(1, 2) for each in attention.project(x)[:2])
    best = (q @ k.mT / 4)[0, :, 10].max(-1)
    assert (best.indices - 10).tolist() == offsets
    assert best.values.tolist() == pytest.approx([9] * 4)


def test_only_a_training_step_may_take_cudnns_attention():
    network = random_network()
    allowed = []
    network.loop.register_forward_pre_hook(
        lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    for is_training in (False, True):
        network.train(is_training)(Inputs(torch.zeros(1, 4, dtype=torch.long)))
    assert allowed == [False, True]
