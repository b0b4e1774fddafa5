"""Exports in other layouts, as transformers and llama.cpp themselves run them."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import data_pipeline
import pretrain
from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.formats import engines
from pretrain.formats.model_folder import save_model, save_tensors
from tests.pretrain.importing.test_llama import saved
from tests.support import error_of, llama_cpp, output_of, small_flags, status_of

pytestmark = pytest.mark.slow

PROMPT = "The value of"
IN_FLOAT32 = ["-t", 1, "-ctk", "f32", "-ctv", "f32", "--flash-attn", "off"]
GROUPED = {"heads": 4, "kv_heads": 2, "width": 32, "rope_base": 50.0, "norm_eps": 0.01}
CAUSAL = {
    "llama": {"attention_bias": True, "rope_scaling": (8.0, 1.0, 4.0, 16.0), "head_width": 12},
    "qwen2": {"attention_bias": "qkv", "tie_embeddings": True},
    "qwen3": {"attention_bias": False, "qk_norm": True, "head_width": 12},
}
WHOLE_ROW = {
    "llada": {"attention_bias": False},
    "biased": {"attention_bias": "qkv", "tie_embeddings": True},
    "shifted": {"attention_bias": False, "shift_outputs": True},
}


def random_model(folder, like, **shape):
    """No weight has its initial value, and the mask has a logit that would often win."""
    from pretrain.network.transformer import shapes_only

    model = pretrain.load(like)
    plain = {"block": "swiglu", "local_init": False, "length": 32}
    network = replace(model.config.network, **GROUPED | plain | shape)
    torch.manual_seed(0)
    weights = {
        name: 0.3 * torch.randn(weight.shape) + (weight.ndim == 1 and "bias" not in name)
        for name, weight in shapes_only(network).weights().items()
    }
    weights.get("output.weight", weights["embedding.weight"])[network.mask_id] *= 10
    config = model.config.model_copy(update={"network": network})
    save_model(folder, config, lambda path: save_tensors(path, weights), model.folder)
    return pretrain.load(folder)


def exported(model, layout):
    out = model.folder.with_name(layout)
    assert status_of("export", model.folder, "--format", layout, "--out", out) == 0
    return out


def assert_same_but_for_the_mask(found, expected, mask_id, atol):
    others = torch.arange(expected.shape[-1]) != mask_id
    torch.testing.assert_close(found[..., others], expected[..., others], atol=atol, rtol=0)
    torch.testing.assert_close(
        found[..., mask_id], expected[..., others].mean(-1), atol=atol, rtol=0
    )


@pytest.mark.parametrize("family", CAUSAL)
def test_a_causal_model_needs_none_of_our_code(trained, tmp_path, family):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = random_model(tmp_path / "model", trained("ar"), **CAUSAL[family])
    assert status_of("import", exported(model, "dlm"), "--out", tmp_path / "again") == 0
    folder = exported(pretrain.load(tmp_path / "again"), "native")
    theirs = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    assert theirs.config.model_type == family
    text = "It's 2024:\n\n  def f(x)"
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    assert ids.tolist() == [model.encode(text)]
    found = theirs(ids).logits.detach()
    assert_same_but_for_the_mask(found, model.logits(ids), model.config.tokenizer.mask_id, 1e-4)


@pytest.mark.parametrize("family", CAUSAL)
def test_llama_cpp_gives_our_logits(trained, tmp_path, family):
    model = random_model(tmp_path / "model", trained("ar"), **CAUSAL[family])
    exact = ["-m", exported(model, "gguf"), "-p", PROMPT, *IN_FLOAT32]
    llama_cpp("llama-debug", *exact, "--save-logits", "--logits-output-dir", tmp_path)
    found = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-gguf.bin", np.float32))
    mask_id = model.config.tokenizer.mask_id
    assert_same_but_for_the_mask(found, model.logits(PROMPT)[-1], mask_id, atol=1e-4)


def test_llama_cpp_writes_our_greedy_text(trained, tmp_path):
    model = pretrain.load(
        shutil.copytree(
            trained("ar", preset="tuned", model__length=32).joinpath("model"),
            tmp_path / "run/model",
        )
    )
    greedy = ["-p", PROMPT, "-n", 6, "--temp", 0, "-no-cnv", *IN_FLOAT32]
    written = llama_cpp("llama-completion", "-m", exported(model, "gguf"), *greedy).stdout
    (sample,) = model.generate(prompt=PROMPT, max_new_tokens=6, temperature=0)
    assert written == sample.text + "\n\n"


@pytest.mark.parametrize("case", WHOLE_ROW)
def test_one_call_of_llama_cpp_gives_our_likeliest_tokens(trained, tmp_path, case):
    model = random_model(tmp_path / "model", trained("mdlm"), **WHOLE_ROW[case])
    one_call = [
        "--diffusion-steps",
        1,
        "--diffusion-eps",
        0.001,
        "--top-k",
        1,
        "-ub",
        32,
        *IN_FLOAT32,
    ]
    done = llama_cpp("llama-diffusion-cli", "-m", exported(model, "gguf"), "-p", PROMPT, *one_call)
    prompt = model.encode(PROMPT)[:-1]
    row = prompt + [model.config.tokenizer.mask_id] * (32 - len(prompt))
    likeliest = model.logits(row).argmax(1)[len(prompt) :].tolist()
    assert len(set(likeliest)) > 1
    assert model.vocabulary.decode(each for each in likeliest if each) in done.stderr


@pytest.mark.parametrize("rule", engines._WORD_RULES, ids=engines._WORD_RULES.values())
def test_llama_cpp_cuts_text_as_the_tokenizer_does(trained, tmp_path, prose, rule):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    steps = {"Digits": pre_tokenizers.Digits(individual_digits=True), "ByteLevel": None}
    cuts = [
        steps[each] if each in steps else pre_tokenizers.Split(Regex(each), "isolated")
        for each in rule
    ]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in rule)
    text = "It'S 1234567 (naïve).\n\n\n  x = y;\n\tWe'll  go"
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, cuts), last])
    tokenizer.decoder = decoders.ByteLevel()
    usual = {"initial_alphabet": last.alphabet(), "special_tokens": ["<|endoftext|>"]}
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=300, **usual))
    (tmp_path / "tokenizer").mkdir()
    tokenizer.save(str(tmp_path / "tokenizer/tokenizer.json"))
    saved(tmp_path / "source", tmp_path / "tokenizer", "biased")
    assert status_of("import", tmp_path / "source", "--out", tmp_path / "model") == 0
    model = pretrain.load(tmp_path / "model")
    assert engines.word_rule(model.vocabulary) == engines._WORD_RULES[rule]
    listed = llama_cpp("llama-tokenize", "-m", exported(model, "gguf"), "-p", text, "--ids").stdout
    assert json.loads(listed) == tokenizer.encode(text).ids


def test_a_model_of_prompts_gets_its_newline_in_llama_cpp(trained, prompted, tmp_path):
    model = random_model(tmp_path / "model", trained("ar", prompted), **CAUSAL["llama"])
    asked = ["-p", "1+2", "-n", 1, "--jinja", "--single-turn", "--verbose-prompt"]
    log = llama_cpp("llama-completion", "-m", exported(model, "gguf"), *asked).stderr
    assert list(map(int, re.findall(r"(\d+) -> '", log))) == model.encode("1+2\n")


def test_a_mask_that_the_import_added_is_left_out_again(tmp_path, tokenizer):
    from safetensors.torch import load_file

    saved(source := tmp_path / "source", tokenizer, "llama", dtype=torch.bfloat16)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).write_text((source / name).read_text().replace("<|mask|>", "<|other|>"))
    (source / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    assert status_of("import", source, "--out", tmp_path / "model") == 0
    model = pretrain.load(tmp_path / "model")
    assert model.config.tokenizer.mask_id == 301
    before, after = (
        load_file(each / "model.safetensors") for each in (source, exported(model, "native"))
    )
    torch.testing.assert_close(
        after, {name: own[:301] for name, own in before.items()}, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("recipe", "size", "layouts"),
    [
        ("mdlm", "tiny", ["llada", "gguf"]),
        ("loopmdm", "170m", ["llada", "gguf"]),
        ("bd3lm", "tiny", ["sdar"]),
        ("ar-draft", "tiny", ["nemotron"]),
        ("ar-draft", "1b", ["nemotron"]),
    ],
)
def test_the_flags_that_the_plan_advises_make_a_recipe_fit(packed, capsys, recipe, size, layouts):
    command = ["plan", "--json", "--recipe", recipe, "--size", size, "--preset", "tuned"]
    for layout in layouts:
        flags = re.findall(r"--set|\S+=\S+", output_of(capsys, *command)["exports"][layout])
        assert output_of(capsys, *command, *flags)["exports"][layout] is None


def test_what_would_not_be_exact_is_refused_by_its_setting(trained, book, tmp_path, capsys):
    data_pipeline.train_tokenizer([book], tmp_path / "pieces", vocab_size=400, kind="sentencepiece")
    assert engines.word_rule(load_vocabulary(tmp_path / "pieces")) is None
    data_pipeline.prepare([book], tmp_path / "data", tmp_path / "pieces")
    planned = output_of(capsys, "plan", "--json", "--recipe", "ar", *small_flags(tmp_path / "data"))
    assert "byte-level BPE" in planned["exports"]["gguf"]
    for run, layout, message in [
        (trained("mdlm"), "native", "--set model.block=swiglu"),
        (trained("loopmdm"), "gguf", "--set loop.max=1"),
        (trained("udlm"), "native", "uniform noise"),
        (trained("ar"), "llada", "not for this method"),
        (trained("ar"), "lama", "did you mean 'llama'"),
    ]:
        assert message in error_of(
            capsys, "export", run, "--format", layout, "--out", tmp_path / "no"
        )
    assert not (tmp_path / "no").exists()
