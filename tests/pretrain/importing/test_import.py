import json
import math
import os
import shutil
import sys
from collections import defaultdict, deque
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import data_pipeline
import pretrain
from pretrain.data.batches import Corpus, Rows
from pretrain.formats.run_folder import RunFolder
from pretrain.importing.source import read_pickle
from pretrain.network.config import NetworkConfig
from pretrain.network.inputs import Inputs
from tests import oracle
from tests.pretrain.report.pages import report
from tests.support import error_of, from_hub, output_of, small_flags, status_of

pytestmark = pytest.mark.slow


def imported(source, out, *flags):
    assert status_of("import", source, "--out", out, *flags) == 0
    return pretrain.load(out)


def logits_of(model, ids, output_positions=None, **inputs):
    states = model.network(
        Inputs(ids, **inputs), loops=model.config.loops, output_positions=output_positions
    )
    return model.network.output.logits(states)


@pytest.mark.parametrize("recipe", ["loopmdm", "ucdlm"])
def test_export_import_export_changes_no_weight(trained, packed, tmp_path, capsys, recipe):
    run = trained(recipe)
    assert status_of("export", run, "--out", tmp_path / "first") == 0
    imported(tmp_path / "first", tmp_path / "model")
    assert status_of("export", tmp_path / "model", "--out", tmp_path / "second") == 0
    first, second = (tmp_path / name / "model.safetensors" for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()
    copy = shutil.copytree(run, tmp_path / "run")
    flags = ["nll", "--data", packed, "--count", 4, "--json"]
    ours, theirs = (output_of(capsys, "eval", path, *flags) for path in (copy, tmp_path / "model"))
    assert (ours["nll"], theirs["training_flops"]) == (theirs["nll"], None)

    tables, _ = report(tmp_path / "page", copy, tmp_path / "model", "--samples", 0)
    assert [row["method"] for row in tables["verdict"]] == [recipe]
    assert any("imported model (unknown FLOPs)" in row["why"] for row in tables["warnings"])
    tables, _ = report(tmp_path / "page", tmp_path / "model")
    assert [row["run"] for row in tables["nll"]] == ["imported model"]


def test_an_export_without_its_training_config_is_read_by_its_card(trained, tmp_path):
    assert status_of("export", trained("ucdlm"), "--out", tmp_path / "hf") == 0
    config = json.loads((tmp_path / "hf/config.json").read_text())
    del config["training"]
    (tmp_path / "hf/config.json").write_text(json.dumps(config))
    model = imported(tmp_path / "hf", tmp_path / "model")
    assert (
        model.generate(steps=4)[0].ids == pretrain.load(trained("ucdlm")).generate(steps=4)[0].ids
    )


def published_layout(network):
    """Our tensors under the authors' names, in the order of their modules."""
    parts = {"vocab_embed.embedding": "embedding.weight"}
    layers = {
        "sigma_map.mlp.0": "noise_embedding.first",
        "sigma_map.mlp.2": "noise_embedding.second",
    }
    in_block = {
        "norm1": "attention_norm",
        "attn_qkv": "attention.qkv",
        "attn_out": "attention.out",
        "norm2": "mlp_norm",
        "mlp.0": "mlp.up",
        "mlp.2": "mlp.down",
        "adaLN_modulation": "modulation",
    }
    for n in range(network.config.layers):
        layers |= {
            f"blocks.{n}.{theirs}": f"blocks.{n}.{ours}" for theirs, ours in in_block.items()
        }
    layers["loop_norm"] = "loop_norm"
    final = {"norm_final": "final_norm", "linear": "output", "adaLN_modulation": "final_modulation"}
    layers |= {f"output_layer.{theirs}": ours for theirs, ours in final.items()}
    for theirs, ours in layers.items():
        parts |= {f"{theirs}.{kind}": f"{ours}.{kind}" for kind in ("weight", "bias")}
    own = network.weights()
    return {f"backbone.{k}": own[v].detach().float() for k, v in parts.items() if v in own}


def dit(tokenizer, timed, seed):
    shape = {"layers": 2, "width": 16, "heads": 2, "mlp_width": 64, "length": 16}
    mask_id = None if timed else tokenizer.mask_id
    config = NetworkConfig(
        vocab=tokenizer.vocab_size, time_conditioning=timed, mask_id=mask_id, **shape
    )
    return oracle.random_network(config, seed=seed).float()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copyfile, (os.devnull, str(self.path))


def nodes_of_an_absent_library(value, module):
    """Shaped as OmegaConf pickles them."""
    node = module.Node()
    node.resolver_cache = defaultdict(dict, {"eval": {("1 + 1",): 2}})
    node.history = deque([1, 2])
    if isinstance(value, dict):
        node._content = {key: nodes_of_an_absent_library(value[key], module) for key in value}
    else:
        node._val = value
    return node


@pytest.mark.parametrize("method", ["mdlm", "DUO"])
def test_published_layouts_give_their_averaged_weights(
    method, packed, tmp_path, monkeypatch, capsys
):
    tokenizer = Corpus([packed], [], 16, True).tokenizer
    averaged, raw = (dit(tokenizer, timed=method == "DUO", seed=seed) for seed in (0, 1))
    tensors = published_layout(averaged)
    (hub := tmp_path / "hub").mkdir()
    save_file(tensors, hub / "model.safetensors")
    settings = {"model_type": method, "cond_dim": 129, "n_heads": 2, "model_length": 16}
    (hub / "config.json").write_text(json.dumps(settings))

    module = ModuleType("absent")
    module.Node = type("Node", (), {"__module__": "absent"})
    stated = {"parameterization": "subs"} if method == "mdlm" else {"algo": {"name": "duo"}}
    config = nodes_of_an_absent_library(stated | {"model": {"length": 16}}, module)
    compiled = (
        (name.replace(".", "._orig_mod.", 1), w) for name, w in published_layout(raw).items()
    )
    state = list(compiled)
    state.insert(5, ("backbone.rotary_emb.inv_freq", torch.ones(4)))
    content = {"state_dict": dict(state), "ema": {"shadow_params": list(tensors.values())}}
    content["hyper_parameters"] = {"config": config, "tokenizer": Touches(tmp_path / "touched")}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "absent", module)
        torch.save(content, tmp_path / "last.ckpt")

    inputs = {"sigma": torch.tensor([0.7])}
    ids = torch.arange(16)[None]
    for source in (hub, tmp_path / "last.ckpt"):
        model = imported(source, tmp_path / f"from-{source.stem}", "--tokenizer", packed)
        expected = averaged.output.logits(averaged(Inputs(ids, **inputs)))
        torch.testing.assert_close(logits_of(model, ids, **inputs), expected)
    assert not (tmp_path / "touched").exists()

    # A network that predicts every token alike has a bound near the log of their number.
    flat = {name: tensor * ("output_layer.linear" not in name) for name, tensor in tensors.items()}
    save_file(flat, hub / "model.safetensors")
    imported(hub, tmp_path / "flat", "--tokenizer", packed)
    result = output_of(
        capsys, "eval", tmp_path / "flat", "nll", "--data", packed, "--count", 64, "--json"
    )
    assert result["nll"] == pytest.approx(math.log(tokenizer.vocab_size), rel=0.1)

    def error(tensors):
        save_file(tensors, hub / "model.safetensors")
        return error_of(capsys, "import", hub, "--out", tmp_path / "no", "--tokenizer", packed)

    assert "no place for the tensors backbone.extra" in error(
        tensors | {"backbone.extra": torch.ones(1)}
    )
    for key, value in {"n_blocks": 3, "hidden_dim": 32, "n_heads": "2", "model_length": 0}.items():
        (hub / "config.json").write_text(json.dumps(settings | {key: value}))
        assert f"its config has {key} = {value!r}" in error(tensors)
    (hub / "config.json").write_text(json.dumps(settings | {"model_length": None}))
    assert "--length 1024" in error(tensors)
    assert imported(hub, tmp_path / "told", "--tokenizer", packed, "--length", 8).config.length == 8
    (hub / "config.json").write_text(json.dumps(settings))
    del tensors["backbone.blocks.1.norm2.weight"]
    assert "blocks.1.mlp_norm.weight is missing" in error(tensors)
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize("norm", [True, False])
def test_loopmdms_own_checkpoint_gives_its_averaged_looped_network(norm, packed, tmp_path, capsys):
    tokenizer = Corpus([packed], [], 16, True).tokenizer
    loop = {"layers": 4, "loop_start": 1, "loop_layers": 2, "loop_add_input": True}
    config = replace(dit(tokenizer, timed=False, seed=0).config, **loop, loop_norm=norm)
    averaged, raw = (oracle.random_network(config, seed=seed).float() for seed in (0, 1))
    state = published_layout(raw)
    for depth, place in enumerate(
        ["head_blocks.0", "mid_blocks.0", "mid_blocks.1", "tail_blocks.0"]
    ):
        own = [name for name in state if f".blocks.{depth}." in name]
        state |= {name.replace(f"blocks.{depth}", place): state[name] for name in own}
    recurrent = {"head_layer_num": 1, "tail_layer_num": 1, "max_loop": 6, "use_loop_norm": norm}

    def saved(algo="recurrent", **changes):
        settings = {"algo": algo, "parameterization": "subs", "recurrent": recurrent | changes}
        content = {
            "state_dict": state,
            "ema": {"shadow_params": list(published_layout(averaged).values())},
            "hyper_parameters": {"config": settings | {"model": {"length": 16, "n_heads": 2}}},
        }
        torch.save(content, tmp_path / "last.ckpt")
        return tmp_path / "last.ckpt"

    model = imported(saved(), tmp_path / "model", "--tokenizer", packed)
    ids = torch.arange(16)[None]
    torch.testing.assert_close(
        model.logits(ids), averaged.output.logits(averaged(Inputs(ids), loops=6))
    )
    assert model.config.network == config
    for changes, message in [
        ({"head_layer_num": 2}, "the config is not of these weights"),
        ({"max_loop": None}, "recurrent.max_loop = no value"),
        ({"use_loop_norm": not norm}, "loop_norm.weight"),
        ({"algo": None}, "how often they loop"),
    ]:
        flags = [saved(**changes), "--out", tmp_path / "no", "--tokenizer", packed]
        assert message in error_of(capsys, "import", *flags)


def test_gpt2_scores_as_in_transformers(tmp_path, prose, capsys):
    from transformers import AutoModelForCausalLM

    from_hub("distilgpt2", "model.safetensors")
    folder = tmp_path / "gpt2"
    model = imported("distilgpt2", folder)
    theirs = AutoModelForCausalLM.from_pretrained("distilgpt2").eval().requires_grad_(False)
    (text := tmp_path / "text.txt").write_text(prose[:30_000])
    data_pipeline.prepare([text], data := tmp_path / "data", folder, val_fraction=0.5)
    row = torch.from_numpy(
        Rows(Corpus([data], [], 1024, False), "validation", 0).read(np.arange(1)).x0
    )
    expected = theirs(row[:, :-1], labels=row[:, :-1])
    found = logits_of(model, row[:, :64])[..., :-1]
    torch.testing.assert_close(found, expected.logits[:, :64], atol=1e-3, rtol=0)
    result = output_of(capsys, "eval", folder, "nll", "--data", data, "--count", 1, "--json")
    assert result["perplexity"] == pytest.approx(expected.loss.exp().item(), rel=1e-3)


def test_a_masked_run_from_a_causal_model_reads_its_outputs_one_place_on(packed, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = Corpus([packed], [], 16, True).tokenizer.vocab_size
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=tokens, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    theirs = GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path / "hf")
    imported(tmp_path / "hf", tmp_path / "model", "--tokenizer", packed)
    flags = small_flags(packed, {"init_from": str(tmp_path / "model"), "budget.steps": 1})
    assert status_of("train", "--recipe", "mdlm", *flags, "--out", tmp_path / "run") == 0
    assert RunFolder(tmp_path / "run").summary()["flops_are_known"] is False
    # The one step has a rate of zero. With only position 0 attended, that state is the causal one.
    model = pretrain.load(tmp_path / "run")
    ids = torch.arange(5, 21)[None]
    inputs = {"attended": torch.arange(16)[None] < 1}
    expected = theirs(ids).logits[0, 0]
    torch.testing.assert_close(logits_of(model, ids, **inputs)[0, 1, 2:], expected[2:])
    chosen = logits_of(model, ids, output_positions=torch.tensor([0, 1, 15]), **inputs)
    torch.testing.assert_close(chosen, logits_of(model, ids, **inputs)[0, [0, 1, 15]])
    assert load_file(tmp_path / "run/model/model.safetensors")["positions.weight"].shape == (16, 16)


def test_torchs_old_file_format_is_read(tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    assert read_pickle(tmp_path / "old.bin")["a"].tolist() == [1, 1]


def test_weights_in_several_files_are_those_of_one(packed, tmp_path, capsys):
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = Corpus([packed], [], 16, True).tokenizer.vocab_size
    config = GPT2Config(vocab_size=tokens, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    theirs = GPT2LMHeadModel(config)
    theirs.save_pretrained(tmp_path / "one")
    theirs.save_pretrained(tmp_path / "several", max_shard_size="20KB")
    one = imported(tmp_path / "one", tmp_path / "from-one", "--tokenizer", packed)
    several = imported(tmp_path / "several", tmp_path / "from-several", "--tokenizer", packed)
    assert several.config.weights_sha256 == one.config.weights_sha256

    [second] = tmp_path.glob("several/model-00002-*")
    second.unlink()
    assert second.name in error_of(capsys, "import", tmp_path / "several", "--out", tmp_path / "no")
