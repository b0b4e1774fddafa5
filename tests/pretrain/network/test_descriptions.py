"""Who sees whom, what a block is, and times for each position, against independent references."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pretrain.flops import Accountant
from pretrain.network.attention import KeyValueCache
from pretrain.network.config import CAUSAL, FULL, Pattern
from pretrain.network.inputs import Inputs
from pretrain.objectives.interface import Scored
from tests.oracle import random_network

IDS = torch.randint(10, (2, 6), generator=torch.Generator().manual_seed(0))
BLOCKS = Pattern("blocks", block_length=2)
GROUPED = {"heads": 4, "kv_heads": 2, "head_width": 6, "rope_base": 500.0, "norm_eps": 0.01}


def llama_of(network, qk_norm):
    """transformers' Llama, or with QK-norm its Qwen3, with our network's weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = network.config
    shape = config.layer_shape
    theirs = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(
            "qwen3" if qk_norm else "llama",
            vocab_size=config.vocab,
            hidden_size=config.width,
            intermediate_size=config.mlp_width,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_width,
            rms_norm_eps=config.norm_eps or 1e-6,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_base},
        )
    )
    ours = network.weights()
    state = {
        "model.embed_tokens.weight": ours["embedding.weight"],
        "model.norm.weight": ours["final_norm.weight"],
        "lm_head.weight": ours["output.weight"],
    }
    for layer in range(config.layers):
        own = {name.removeprefix(f"blocks.{layer}."): weight for name, weight in ours.items()}
        q, k, v = own["attention.qkv.weight"].split(shape.matrices.qkv.outputs)
        gate, up = own["mlp.up.weight"].chunk(2)
        named = {
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": own["attention.out.weight"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": own["mlp.down.weight"],
            "input_layernorm": own["attention_norm.weight"],
            "post_attention_layernorm": own["mlp_norm.weight"],
        }
        if qk_norm:
            named["self_attn.q_norm"] = own["attention.query_gain"]
            named["self_attn.k_norm"] = own["attention.key_gain"]
        state |= {f"model.layers.{layer}.{name}.weight": weight for name, weight in named.items()}
    theirs.load_state_dict(state)
    return theirs.eval()


@torch.no_grad()
@pytest.mark.parametrize("shape", [{}, GROUPED, GROUPED | {"qk_norm": True}])
def test_the_swiglu_block_is_llamas(shape):
    network = random_network(block="swiglu", causal=True, mask_id=None, **shape).float()
    expected = llama_of(network, qk_norm="qk_norm" in shape)(IDS).logits
    torch.testing.assert_close(
        network.output.logits(network(Inputs(IDS))), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("block", ["gpt2", "swiglu"])
def test_the_flops_of_grouped_keys_are_torchs(block):
    network = random_network(block=block, length=6, **GROUPED)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(Inputs(IDS), loops=2)
    assert counter.get_total_flops() == IDS.numel() * Accountant(network.config).layers(loops=2)


def influence(network, attended=None):
    """[query, key]: whether a token changes the state at a position, in the first row."""
    before = network(Inputs(IDS, attended), loops=2)[0]
    changed = [
        network(Inputs(IDS + (torch.arange(6) == key), attended), loops=2)[0] for key in range(6)
    ]
    return torch.stack([(after != before).any(1) for after in changed], dim=1).int().tolist()


@pytest.mark.parametrize(
    ("pattern", "sees"),
    [(FULL, lambda q, k: 1), (CAUSAL, lambda q, k: k <= q), (BLOCKS, lambda q, k: k <= q | 1)],
)
def test_a_token_reaches_exactly_the_positions_that_its_pattern_and_segment_allow(pattern, sees):
    network = random_network(pattern=pattern)
    assert influence(network) == [[sees(q, k) for k in range(6)] for q in range(6)]
    segments = [1, 1, 2, 2, 2, 0]
    found = influence(network, torch.tensor([segments] * 2))
    assert found == [
        [sees(q, k) * (segments[q] == segments[k]) for k in range(6)] for q in range(6)
    ]


@pytest.mark.parametrize("pattern", [FULL, CAUSAL, BLOCKS])
@pytest.mark.parametrize("positions", ["rotary", "absolute"])
def test_packed_and_padded_texts_get_the_states_that_they_have_alone(pattern, positions):
    network = random_network(pattern=pattern, positions=positions, length=6)
    inputs = Inputs(
        IDS,
        position_ids=torch.tensor([[0, 1, 2, 0, 1, 2], [0, 0, 1, 2, 3, 0]]),
        attended=torch.tensor([[1, 1, 1, 2, 2, 2], [0, 1, 1, 1, 1, 0]]),
    )
    together = network(inputs, loops=2)
    for row, text in ((0, slice(3)), (0, slice(3, 6)), (1, slice(1, 5))):
        torch.testing.assert_close(
            together[row, text], network(Inputs(IDS[[row], text]), loops=2)[0]
        )


def test_a_cache_takes_a_block_at_a_time():
    network = random_network(pattern=BLOCKS, **GROUPED)
    cache = KeyValueCache(6)
    parts = [network(Inputs(ids), loops=3, cache=cache) for ids in IDS.split([2, 4], dim=1)]
    torch.testing.assert_close(torch.cat(parts, 1), network(Inputs(IDS), loops=3))


@pytest.mark.parametrize("block", ["dit", "swiglu"])
@pytest.mark.parametrize("rows", [1, 2])
def test_each_position_may_have_its_own_time(block, rows):
    network = random_network(block=block, time_conditioning=True)
    ids = IDS[:rows]
    sigma = torch.tensor([[0.3, 2.0], [1.0, 0.1]])[:rows]
    halves = torch.tensor([[1, 1, 1, 2, 2, 2]] * rows)
    together = network(Inputs(ids, sigma=sigma.repeat_interleave(3, dim=1), attended=halves))
    alone = [network(Inputs(half, sigma=sigma[:, n])) for n, half in enumerate(ids.chunk(2, dim=1))]
    torch.testing.assert_close(together, torch.cat(alone, dim=1))


def test_a_weight_may_be_a_rows_or_a_positions():
    where = np.array([[True, False], [True, True]])
    tokens = np.zeros((2, 2), np.int64)
    assert Scored.of(where, np.array([1.0, 2]), tokens).weights.tolist() == [1, 2, 2]
    assert Scored.of(where, np.array([[1.0, 2], [3, 4]]), tokens).weights.tolist() == [1, 3, 4]


def test_shifted_outputs_are_the_states_one_place_before():
    plain = random_network()(Inputs(IDS))
    shifted = random_network(shift_outputs=True)
    torch.testing.assert_close(shifted(Inputs(IDS))[:, 1:], plain[:, :-1])
    torch.testing.assert_close(
        shifted(Inputs(IDS), output_positions=torch.tensor([1, 11])), plain[[0, 1], [0, 4]]
    )


def test_a_block_without_modulation_gets_the_time_added_to_its_input():
    timed = random_network(block="gpt2", time_conditioning=True)
    untimed = random_network(block="gpt2")
    untimed.load_weights({k: w for k, w in timed.weights().items() if not k.startswith("noise")})
    sigma = torch.tensor([0.3, 2.0]).double()
    shift = timed.noise_shift(timed.noise_embedding(sigma))
    torch.testing.assert_close(
        timed(Inputs(IDS, sigma=sigma)), untimed(Inputs(timed.embedding(IDS) + shift))
    )


def test_gpt2s_norm_has_its_bias():
    norm = random_network(block="gpt2").final_norm
    h = torch.randn(3, 8).double()
    scaled = (h - h.mean(1, keepdim=True)) / (h.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(norm(h), scaled * norm.weight + norm.bias)
    assert norm.bias.any()
