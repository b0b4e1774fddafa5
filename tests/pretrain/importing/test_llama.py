import json
import shutil

import pytest
import torch

import pretrain
from pretrain.recipe.stored import read_resolved
from tests.support import SMALL, error_of, from_hub, status_of

pytestmark = pytest.mark.slow

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA_3, "head_dim": 16, "rms_norm_eps": 1e-2}),
    "biased": ("llama", {"attention_bias": True, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 12, "rms_norm_eps": 1e-2}),
}
TOKENS = 301


def saved(folder, tokenizer, case, dtype=torch.float32, **saving):
    """With spare rows in its tables, and no weight at its initial 0 or 1."""
    from transformers import AutoConfig, AutoModelForCausalLM

    family, own = CASES[case]
    shape = {"hidden_size": 24, "num_hidden_layers": 3, "intermediate_size": 40}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=TOKENS + 37, **shape | own)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((weight + 0.3 * torch.randn_like(weight)).to(dtype))
    shutil.copytree(tokenizer, folder)
    model.save_pretrained(folder, **saving)
    if dtype != torch.float32:
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
    return model


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_transformers_and_survive_an_export(tmp_path, tokenizer, case):
    from transformers import AutoModelForCausalLM

    theirs = saved(tmp_path / "source", tokenizer, case, max_shard_size="30kB")
    assert status_of("import", tmp_path / "source", "--out", tmp_path / "model") == 0
    assert status_of("export", tmp_path / "model", "--out", tmp_path / "export") == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    model = pretrain.load(tmp_path / "model")
    real = torch.arange(TOKENS) != model.config.tokenizer.mask_id
    ids = torch.arange(TOKENS)[real][torch.randint(TOKENS - 1, (2, 60))]
    expected = theirs(ids).logits[..., :TOKENS][..., real]
    for found in (model.logits(ids), exported(ids).logits):
        torch.testing.assert_close(found[..., real], expected, atol=1e-4, rtol=0)
    prompt = model.encode("The value")
    others = [model.config.tokenizer.mask_id, *range(TOKENS, TOKENS + 37)]
    greedy = theirs.generate(torch.tensor([prompt]), max_new_tokens=5, suppress_tokens=others)
    (sample,) = model.generate(prompt="The value", max_new_tokens=5, temperature=0)
    assert sample.ids == greedy[0].tolist()


@pytest.mark.parametrize("place", ["added_tokens_decoder", "additional_special_tokens"])
def test_added_tokens_and_stops_are_the_sources(tmp_path, tokenizer, place):
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    source = tmp_path / "source"
    theirs = saved(source, tokenizer, "qwen3")
    listed = {
        "added_tokens_decoder": {
            TOKENS: {"content": "<think>", "special": False},
            TOKENS + 1: {"content": "<|end|>", "special": True},
        },
        "additional_special_tokens": ["<think>", "<|end|>"],
    }
    config = json.loads((source / "tokenizer_config.json").read_text())
    config |= {place: listed[place], "tokenizer_class": "PreTrainedTokenizerFast"}
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    their_tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = their_tokenizer("The value", return_tensors="pt").input_ids
    others = [their_tokenizer.mask_token_id, *range(TOKENS + 2, TOKENS + 37)]
    greedy = theirs.generate(prompt, max_new_tokens=3, suppress_tokens=others, eos_token_id=None)[0]
    stops = [their_tokenizer.eos_token_id, TOKENS + 1, int(greedy[-1])]
    GenerationConfig(eos_token_id=stops).save_pretrained(source)
    written = greedy[prompt.shape[1] :].tolist()
    expected = greedy[: prompt.shape[1] + written.index(stops[-1]) + 1].tolist()

    assert status_of("import", source, "--out", tmp_path / "model") == 0
    model = pretrain.load(tmp_path / "model")
    added = their_tokenizer.get_added_vocab()
    assert {token: model.vocabulary.backend.pieces[token] for token in added} == added
    assert model.network.embedding.weight[-2:].equal(theirs.model.embed_tokens.weight[TOKENS:][:2])
    (sample,) = model.generate(prompt="The value", temperature=0)
    assert (sample.ids, sample.network_calls) == (expected, len(expected) - prompt.shape[1])
    assert status_of("export", tmp_path / "model", "--out", tmp_path / "export") == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    assert exported.generation_config.eos_token_id == stops
    assert exported.generate(prompt, max_new_tokens=9)[0].tolist() == expected
    assert status_of("import", tmp_path / "export", "--out", tmp_path / "again") == 0
    assert list(pretrain.load(tmp_path / "again").stop_ids) == stops


def test_smollm2_has_its_own_logits_and_likelihood(tmp_path, prose):
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M"
    from_hub(name, "model.safetensors")
    assert status_of("import", name, "--out", tmp_path / "model") == 0
    model = pretrain.load(tmp_path / "model")
    ids = torch.tensor([[0, *model.encode(prose[:150])]])
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids, labels=ids)
    torch.testing.assert_close(model.logits(ids)[..., :-1], theirs.logits, atol=1e-3, rtol=0)
    assert model.nll(prose[:150]) == pytest.approx(float(theirs.loss), abs=1e-4)


def test_what_would_change_the_result_is_refused_by_name(tmp_path, tokenizer, capsys):
    saved(source := tmp_path / "source", tokenizer, "qwen3")
    sound = json.loads((source / "config.json").read_text())
    for change, message in [
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
        ({"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 4.0}}, "= yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map.AutoModel"),
        ({"num_key_value_heads": 4}, "num_key_value_heads = 4, and its tensors have 2"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"attention_bias": True}, "bias is missing"),
        ({"tie_word_embeddings": True}, "not its input table"),
    ]:
        (source / "config.json").write_text(json.dumps(sound | change))
        assert message in error_of(capsys, "import", source, "--out", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_tokenizer_that_adds_bos_keeps_it(tmp_path, tokenizer):
    from tokenizers import Tokenizer, processors

    saved(source := tmp_path / "source", tokenizer, "llama")
    backend = Tokenizer.from_file(str(source / "tokenizer.json"))
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", TOKENS)])
    backend.save(str(source / "tokenizer.json"))
    assert status_of("import", source, "--out", tmp_path / "model") == 0
    assert pretrain.load(tmp_path / "model").encode("the") == backend.encode("the").ids


def test_a_run_takes_shape_and_preset_from_an_import_and_hands_them_on(tmp_path, tokenizer, packed):
    saved(tmp_path / "source", tokenizer, "llama", dtype=torch.bfloat16)
    start = tmp_path / "model"
    assert status_of("import", tmp_path / "source", "--out", start) == 0
    original = pretrain.load(start)
    assert (start / "model.safetensors").stat().st_size < 2.2 * sum(
        weight.numel() for weight in original.network.parameters()
    )
    rows = {key: value for key, value in SMALL.items() if key not in ("model.width", "model.heads")}

    def train(recipe, start, name, more=None, **flags):
        settings = (
            rows | {"init_from": start, "budget.steps": 2, "optimizer.lr": 1e-9} | (more or {})
        )
        return pretrain.train(
            recipe=recipe, data=packed, out=tmp_path / name, settings=settings, **flags
        )

    first = train("loopbd3lm", start, "first")
    second = train("ar", first, "second", ds_config="zero3")
    third = train("mdlm", second, "third", preset="tuned")
    copied = shutil.copytree(third.model, tmp_path / "copied")
    assert train("mdlm", copied, "fourth").summary()["preset"] == "finetune"
    presets = [run.summary()["preset"] for run in (first, second, third)]
    assert presets == ["finetune", "finetune", "tuned"]
    assert read_resolved(third.recipe_file).optimizer == read_resolved(first.recipe_file).optimizer
    ids = original.encode("The same function")
    torch.testing.assert_close(pretrain.load(second).logits(ids), original.logits(ids))
    # With blocks of one, a converted model starts as the original.
    single = train("bd3lm", start, "single", more={"objective.block_length": 1})
    torch.testing.assert_close(pretrain.load(single).logits(ids)[1:], original.logits(ids)[:-1])
    shutil.rmtree(start)
    shutil.rmtree(second)
    assert train("mdlm", second, "third", preset="tuned").finished
