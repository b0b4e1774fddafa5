"""The diffusion families, against the networks of transformers that they are built on."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import pretrain
from tests.support import SMALL, error_of, status_of

pytestmark = pytest.mark.slow

TOKENS = 302
MASK = TOKENS - 1
SHAPE = {
    "vocab_size": TOKENS + 18,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-2,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 16.0,
    "beta_fast": 4.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 48,
    "llama_4_scaling_beta": 0.1,
}
LLADA = {
    "d_model": 32,
    "n_layers": 3,
    "n_heads": 4,
    "n_kv_heads": 2,
    "mlp_hidden_size": 40,
    "vocab_size": TOKENS,
    "embedding_size": TOKENS + 18,
    "max_sequence_length": 64,
    "weight_tying": False,
    "rms_norm_eps": 1e-2,
    "rope_theta": 10000.0,
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    **dict.fromkeys(
        ["alibi", "attention_layer_norm", "include_bias", "input_emb_norm", "scale_logits"], False
    ),
}
RENAMING = {
    "llada": {
        r"model\.embed_tokens": "wte",
        r"model\.norm": "ln_f",
        "lm_head|mlp.down_proj": "ff_out",
        r"model\.layers": "blocks",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ff_norm",
        "o_proj": "attn_out",
        "gate_proj": "ff_proj",
        r"self_attn\.|mlp\.": "",
        "^": "model.transformer.",
    },
    "nemotron_labs_diffusion": {"^model": "encoder", "lm_head": "diffusion_head"},
}
# The base, its own settings, how many tokens see one another, and the flags that it needs.
CASES = {
    "llada": ("llama", {}, 64, []),
    "Dream": ("qwen2", {}, 64, []),
    "sdar": ("qwen3", {"head_dim": 12, "block_size": 4}, 4, []),
    "nemotron_labs_diffusion": (
        "ministral3",
        {"head_dim": 16, "block_size": 32, "rope_parameters": YARN},
        1,
        [],
    ),
    "a2d-llama": ("llama", {"tie_word_embeddings": True}, 64, ["--method", "mdlm"]),
    "a2d-qwen2": ("qwen2", {}, 8, ["--block-length", 8]),
    "a2d-qwen3": ("qwen3", {"head_dim": 8}, 64, ["--method", "mdlm"]),
}


def saved(folder, tokenizer, kind):
    """Its mask is not the one that its tokenizer would give."""
    from tokenizers import Tokenizer
    from transformers import AutoConfig, AutoModelForCausalLM

    base, own, _, _ = CASES[kind]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(base, **SHAPE | own))
    for weight in model.eval().requires_grad_(False).parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    shutil.copytree(tokenizer, folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|their mask|>"])
    backend.save(str(folder / "tokenizer.json"))
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    config = LLADA if kind == "llada" else json.loads((folder / "config.json").read_text())
    config = config | {"model_type": kind, "mask_token_id": MASK, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    weights = load_file(folder / "model.safetensors")
    for old, new in RENAMING.get(kind, {}).items():
        weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors")
    return model


def imported(tmp_path, tokenizer, kind):
    theirs = saved(tmp_path / "source", tokenizer, kind)
    flags = ["--flops", "1e9", *CASES[kind][3]] if "a2d" in kind else []
    assert status_of("import", tmp_path / "source", "--out", tmp_path / "in", *flags) == 0
    return theirs, pretrain.load(tmp_path / "in")


def their_logits(theirs, ids, kind):
    blocks = torch.arange(ids.shape[1]) // CASES[kind][2]
    logits = theirs(ids, attention_mask=(blocks <= blocks[:, None])[None, None]).logits
    return (logits.roll(1, dims=1) if kind == "Dream" else logits)[..., :MASK]


@pytest.mark.parametrize("kind", CASES)
def test_a_family_has_its_logits_and_comes_out_as_it_went_in(tmp_path, tokenizer, kind):
    theirs, model = imported(tmp_path, tokenizer, kind)
    ids = torch.randint(TOKENS, (2, 48)).masked_fill(torch.rand(2, 48) < 0.3, MASK)
    expected = their_logits(theirs, ids, kind)
    torch.testing.assert_close(model.logits(ids)[..., :MASK], expected, atol=1e-4, rtol=0)

    assert (
        status_of("export", tmp_path / "in", "--format", "native", "--out", tmp_path / "out") == 0
    )
    before, after = (load_file(tmp_path / each / "model.safetensors") for each in ("source", "out"))
    before = {name: own[:TOKENS] if len(own) > TOKENS else own for name, own in before.items()}
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert "license: mit" in (tmp_path / "out/README.md").read_text()
    assert str(tmp_path) not in (tmp_path / "out/README.md").read_text()
    assert status_of("import", tmp_path / "out", "--out", tmp_path / "again") == 0
    again = pretrain.load(tmp_path / "again").config
    assert again.network == model.config.network
    assert again.base == model.config.base


@pytest.mark.parametrize("kind", ["llada", "Dream", "sdar"])
def test_a_row_is_the_prompt_and_its_masks_and_nothing_else(tmp_path, tokenizer, kind):
    theirs, model = imported(tmp_path, tokenizer, kind)
    prompts = ["The value of", "a"]
    greedy = {"sampler": "left-to-right", "max_new_tokens": 3}
    for prompt, sample in zip(prompts, model.generate(prompt=prompts, **greedy), strict=True):
        ids = model.encode(prompt)
        end = len(ids) + 3
        row = torch.tensor([ids + [MASK] * (3 + (-end % 4 if kind == "sdar" else 0))])
        for place in range(len(ids), end):
            row[0, place] = their_logits(theirs, row, kind)[0, place].argmax()
        assert sample.ids == row[0, :end].tolist()

    ids = model.encode("The value of")
    (answer,) = model.encode("s")
    row = torch.tensor([ids + [MASK] * (4 - len(ids) % 4 if kind == "sdar" else 1)])
    expected = -their_logits(theirs, row, kind)[0, len(ids)].log_softmax(0)[answer]
    assert model.nll("s", prompt="The value of") == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.parametrize("kind", ["llada", "sdar"])
def test_nothing_depends_on_the_rows_length_or_on_the_batch(tmp_path, tokenizer, kind):
    saved(source := tmp_path / "source", tokenizer, kind)
    turn = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    (source / "chat_template.jinja").write_text(turn + "{{ ':' if add_generation_prompt }}")
    for length in (32, 64):
        assert status_of("import", source, "--length", length, "--out", tmp_path / str(length)) == 0
    short, long = (pretrain.load(tmp_path / name) for name in ("32", "64"))
    asked = {"prompt": [{"role": "user", "content": "The"}], "draws": 4}
    assert short.nll("s", **asked) == pytest.approx(long.nll("s", **asked))
    settings = {"sampler": "spread", "max_new_tokens": 6}
    (alone,), (together, _) = (
        long.generate(prompt=each, **settings) for each in (["a"], ["a", "The value of"])
    )
    assert (alone.ids, alone.flops) == (together.ids, together.flops)
    if kind == "llada":
        assert short.generate(infill="a<gap:3>b", steps=2)[0].text.startswith("a")


def test_our_export_stops_where_the_source_does(tmp_path, tokenizer):
    from transformers import AutoModel

    _, model = imported(tmp_path, tokenizer, "Dream")
    settings = {"sampler": "left-to-right", "max_new_tokens": 8}
    ids = model.generate(prompt="a", **settings)[0].ids
    (tmp_path / "source/generation_config.json").write_text(json.dumps({"eos_token_id": ids[3]}))
    assert status_of("import", tmp_path / "source", "--out", tmp_path / "stopping") == 0
    assert status_of("export", tmp_path / "stopping", "--out", tmp_path / "export") == 0
    exported = AutoModel.from_pretrained(tmp_path / "export", trust_remote_code=True)
    written = exported.generate(torch.tensor([ids[:1]]), **settings)
    assert written[0].tolist() == ids[: ids.index(ids[3], 1) + 1]


def test_nemotron_checks_its_drafts(tmp_path, tokenizer):
    _, model = imported(tmp_path, tokenizer, "nemotron_labs_diffusion")
    assert model.config.length == YARN["original_max_position_embeddings"]
    drafted, plain = (
        model.generate(prompt="The", sampler=name, temperature=0, max_new_tokens=12)[0].ids
        for name in ("verify", "left-to-right")
    )
    assert drafted == plain


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("Dream", "loopmdm"),
        ("llada", "mcdlm"),
        ("sdar", "loopbd3lm"),
        ("nemotron_labs_diffusion", "ar-draft"),
    ],
)
def test_a_run_starts_at_an_imported_models_logits(tmp_path, tokenizer, book, kind, recipe):
    import data_pipeline

    _, model = imported(tmp_path, tokenizer, kind)
    data_pipeline.prepare([book], tmp_path / "data", tmp_path / "in")
    settings = {key: SMALL[key] for key in SMALL.keys() - {"model.width", "model.heads"}}
    settings |= {"init_from": tmp_path / "in", "budget.steps": 2, "optimizer.lr": 1e-9}
    if kind == "sdar":
        settings["objective.block_length"] = 4
    run = pretrain.train(
        recipe=recipe, data=tmp_path / "data", out=tmp_path / "run", settings=settings
    )
    trained = pretrain.load(run)
    ids = torch.tensor([5, 6, MASK, 7, MASK, MASK, 8, 9])
    torch.testing.assert_close(trained.logits(ids), model.logits(ids), atol=1e-4, rtol=0)
    assert trained.config.base.licence == "mit"


def test_what_a_config_leaves_open_or_changes_is_refused(tmp_path, tokenizer, capsys):
    for number, (kind, change, flags, message) in enumerate(
        [
            ("a2d-llama", {}, [], "pass --method mdlm, or --block-length"),
            ("sdar", {"block_size": None}, [], "pass --block-length"),
            ("sdar", {"mask_token_id": 40}, [], "mask_token_id = 40"),
            ("llada", {"scale_logits": True}, [], "scale_logits"),
            ("llada", {"rope": None}, [], "rope = None"),
            ("llada", {}, ["--block-length", 4], "--block-length is for"),
            ("Dream", {}, ["--shift-outputs"], "--shift-outputs is for"),
            ("nemotron_labs_diffusion", {}, ["--length", 64], "over its 48 positions"),
        ]
    ):
        saved(source := tmp_path / str(number), tokenizer, kind)
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | change))
        assert message in error_of(capsys, "import", source, "--out", tmp_path / "no", *flags)
