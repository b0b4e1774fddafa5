"""GPT-2 as training scripts save it, and files that disagree with their config."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

import pretrain
from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.model import load_for_inference
from pretrain.network.inputs import Inputs
from tests.support import error_of, status_of

pytestmark = pytest.mark.slow

IDS = torch.arange(5, 21)[None]


def gpt2(folder, **settings):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    shape = {"vocab_size": 301, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape | settings)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


def pickled(wrap):
    def save(model, folder):
        (folder / "model.safetensors").unlink()
        torch.save(wrap(model), folder / "pytorch_model.bin")

    return save


@pytest.mark.parametrize(
    ("settings", "save"),
    [
        ({"vocab_size": 320}, None),
        ({"vocab_size": 384, "tie_word_embeddings": False}, None),
        ({"activation_function": "gelu_pytorch_tanh"}, None),
        ({}, lambda model, folder: save_model(model, folder / "model.safetensors")),
        ({}, pickled(lambda model: model.state_dict(prefix="module._orig_mod."))),
        ({}, pickled(lambda model: {"model": model.state_dict(), "step": 3})),
    ],
)
def test_each_form_gives_transformers_logits(tokenizer, tmp_path, settings, save):
    theirs = gpt2(tmp_path / "hf", **settings)
    if save:
        save(theirs, tmp_path / "hf")
    assert (
        status_of("import", tmp_path / "hf", "--tokenizer", tokenizer, "--out", tmp_path / "m") == 0
    )
    network = pretrain.load(tmp_path / "m").network
    tokens = torch.arange(301) != load_vocabulary(tokenizer).info.mask_id
    found = network.output.logits(network(Inputs(IDS)))
    torch.testing.assert_close(found[..., tokens], theirs(IDS).logits[..., :301][..., tokens])


def test_a_source_that_disagrees_with_itself_is_refused(trained, tokenizer, tmp_path, capsys):
    gpt2(source := tmp_path / "hf")
    config = json.loads((source / "config.json").read_text())
    weights = load_file(source / "model.safetensors")

    def error(settings=None, tensors=None):
        (source / "config.json").write_text(json.dumps(config | (settings or {})))
        save_file(weights | (tensors or {}), source / "model.safetensors")
        return error_of(
            capsys, "import", source, "--tokenizer", tokenizer, "--out", tmp_path / "no"
        )

    wrong = {"n_layer": 3, "n_embd": 32, "n_inner": 8, "n_positions": 8, "vocab_size": 300}
    for key, value in [*wrong.items(), *(("n_head", heads) for heads in (0, None, "2", 2.5))]:
        assert f"its config has {key} = {value!r}" in error({key: value})
    assert "3 heads do not fit" in error({"n_head": 3})
    assert "holds NaN" in error(tensors={"transformer.ln_f.bias": torch.full((16,), torch.nan)})
    table = {"transformer.wte.weight": torch.zeros(1024, 16)}
    assert "name its own with --tokenizer" in error({"vocab_size": 1024}, table)

    shutil.rmtree(source)
    assert status_of("export", trained("mdlm"), "--out", source) == 0
    config = json.loads((source / "config.json").read_text())
    weights = load_file(source / "model.safetensors")
    assert "0 heads do not fit" in error({"network": config["network"] | {"heads": 0}})
    assert "num_hidden_layers = 9" in error({"num_hidden_layers": 9})
    assert not (tmp_path / "no").exists()


def test_a_pickle_that_cannot_be_read_gets_no_advice_to_run_it(tmp_path, capsys):
    torch.save({"state_dict": {}, "function": os.getcwd}, tmp_path / "blocked.ckpt")
    torch.save({"state_dict": {}}, tmp_path / "newer.ckpt", pickle_protocol=4)
    (tmp_path / "page.ckpt").write_text("<html>Not found</html>")
    for path in tmp_path.glob("*.ckpt"):
        message = error_of(capsys, "import", path, "--out", tmp_path / "no")
        assert "without running code, or is damaged" in message
        assert "weights_only" not in message


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_imported_model_is_not_rounded_below_its_file(
    trained, tokenizer, tmp_path, monkeypatch, dtype
):
    gpt2(tmp_path / "hf").to(getattr(torch, dtype)).save_pretrained(tmp_path / "hf")
    assert (
        status_of("import", tmp_path / "hf", "--tokenizer", tokenizer, "--out", tmp_path / "m") == 0
    )
    run = trained("mdlm")
    monkeypatch.setattr("pretrain.device.prefers_bf16", lambda _: True)

    def precision(path, asked=None):
        return load_for_inference(path, torch.device("cpu"), asked).network_precision

    assert precision(tmp_path / "m") == ("bfloat16" if dtype == "bfloat16" else "float32")
    assert precision(tmp_path / "m", "bfloat16") == precision(run) == "bfloat16"
