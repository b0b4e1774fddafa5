"""An export in the hands of transformers' Trainer, collators and `generate`."""

import numpy as np
import pytest
import torch

import pretrain
from pretrain.data.batches import Batch
from pretrain.evaluation.nll import row_nlls
from pretrain.export.folder import export
from pretrain.export.tokenizer import newline_tokens
from pretrain.network.inputs import Inputs
from pretrain.objectives.interface import Denoiser
from tests.support import from_hub, status_of

pytestmark = pytest.mark.slow

TEXTS = ["the value", "a", "of the object is", "if x"]
LOOPED = {"loop__max": 2}
TIED = {"model__block": "swiglu", "model__tie_embeddings": True}


@pytest.fixture
def opened(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    def open_export(folder):
        if not (folder / "config.json").exists():
            export(folder, folder := tmp_path / "hf")
        return (
            auto.from_pretrained(folder, trust_remote_code=True)
            for auto in (AutoModel, AutoTokenizer)
        )

    return open_export


def fit(model, tokenizer, folder, collator=None, **arguments):
    """One step of plain gradient descent on all the texts."""
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

    usual = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    rows = [tokenizer(text) for text in TEXTS]
    trainer = Trainer(
        model,
        TrainingArguments(folder, **usual | quiet | arguments),
        data_collator=collator or DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
    )
    trainer.train()
    return trainer


def test_trainers_options_do_not_change_the_step(trained, opened, tmp_path):
    from transformers import DataCollatorWithFlattening

    model, tokenizer = opened(trained("ar", **LOOPED))
    # The collator gives no label to the padding's id, which is also BOS here.
    rows = [torch.tensor([tokenizer(text).input_ids]) for text in TEXTS]
    losses = [model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in rows]
    (sum(losses) / sum(ids.shape[1] - 1 for ids in rows)).backward()
    expected = {name: own - 0.1 * own.grad for name, own in model.named_parameters()}
    tokenizer.padding_side = "right"
    for options in [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"gradient_checkpointing": True},
        {"label_smoothing_factor": 1e-9},
        {"collator": DataCollatorWithFlattening()},
    ]:
        model, _ = opened(tmp_path / "hf")
        fit(model, tokenizer, tmp_path / "out", **options)
        found = dict(model.named_parameters())
        torch.testing.assert_close(found, expected, msg=lambda text, o=options: f"{o}: {text}")


@pytest.mark.parametrize(("recipe", "settings"), [("ar", LOOPED), ("loopmdm", TIED)])
def test_a_model_with_new_tokens_is_tuned_saved_and_imported(
    trained, opened, tmp_path, recipe, settings
):
    model, tokenizer = opened(trained(recipe, **settings))
    ids = torch.arange(5, 12)[None]
    before = model(ids).logits.detach()
    tokenizer.add_tokens(["<turn>", "<tool>"])
    model.resize_token_embeddings(len(tokenizer))
    torch.testing.assert_close(model(ids).logits[..., :-2], before)
    trainer = fit(model, tokenizer, tmp_path / "out", bf16=True)
    assert trainer.evaluate()["eval_loss"] > 0
    saved = tmp_path / "out/checkpoint-1"
    again, _ = opened(saved)
    torch.testing.assert_close(again.state_dict(), model.state_dict())
    assert status_of("import", saved, "--out", tmp_path / "model") == 0
    ours = pretrain.load(tmp_path / "model")
    hidden = ours.network(Inputs(ids), loops=ours.config.loops)
    torch.testing.assert_close(ours.network.output.logits(hidden), again(ids).logits)
    assert ours.vocabulary.encode("<tool>").tolist() == [len(tokenizer) - 1]


@pytest.mark.parametrize(("recipe", "layout"), [("mdlm", "prompted"), ("ucdlm", "packed")])
def test_clean_rows_get_the_methods_own_bound(trained, opened, request, recipe, layout):
    run = trained(recipe, request.getfixturevalue(layout))
    model, _ = opened(run)
    ours = pretrain.load(run)
    rows = ours.config.row_layout
    given, text = (ours.vocabulary.encode(part).tolist() for part in ("1+2\n", "3"))
    row = rows.closed_row(given, text)
    batch = Batch.of([row] * 2000, rows, ours.config.tokenizer, score_frame=False)
    denoiser = Denoiser(ours.network, ours.config.loops)
    nlls, *_ = row_nlls(ours.objective, denoiser, batch, np.arange(2000), draws=1, seed=0)
    torch.manual_seed(0)
    ids, labels = (torch.tensor([[*first, *text]] * 2000) for first in (given, [-100] * len(given)))
    assert model(ids, labels=labels).loss.item() * len(text) == pytest.approx(nlls.mean(), rel=0.1)


def test_a_causal_model_takes_transformers_usual_arguments(trained, opened):
    model, tokenizer = opened(trained("ar", **LOOPED))
    ids = tokenizer("the value", return_tensors="pt").input_ids
    logits = model(ids).logits
    numbers = torch.arange(ids.shape[1])[None]
    embedded = model.get_input_embeddings()(ids)
    torch.testing.assert_close(model(inputs_embeds=embedded, position_ids=numbers).logits, logits)
    with pytest.raises(ValueError, match="count up by one"):
        model(ids, position_ids=2 * numbers)
    twice = tokenizer(tokenizer.bos_token + "the value", return_tensors="pt").input_ids
    torch.testing.assert_close(model(twice).logits[:, 1:], logits)
    greedy = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    once = model(ids, loops=1).logits[:, -1]
    assert not torch.allclose(once, logits[:, -1])
    for prompt in (ids, twice):
        torch.testing.assert_close(model.generate(prompt, loops=1, **greedy).logits[0], once)
    widths = []
    model.network.register_forward_pre_hook(lambda _, given: widths.append(given[0].ids.shape[1]))
    three = {"max_new_tokens": 3, "min_new_tokens": 3}
    assert model.generate(ids, **three)[:, -3:].equal(
        model.generate(inputs_embeds=embedded, **three)
    )
    assert widths == [ids.shape[1], 1, 1] * 2


def test_a_diffusion_model_ends_and_measures_its_rows_as_transformers_does(trained, opened, padded):
    from transformers import GenerationConfig

    model, tokenizer = opened(run := trained("loopmdm", padded))
    ids = tokenizer(["the"] * 200, return_tensors="pt").input_ids

    def generate(**settings):
        torch.manual_seed(0)
        return model.generate(ids, steps=2, **settings)[:, ids.shape[1] :].tolist()

    whole = generate(max_length=ids.shape[1] + 6, use_cache=True)
    assert whole == generate(generation_config=GenerationConfig(max_new_tokens=6))
    end = whole[0][2]
    cut = [row[: row.index(end) + 1] if end in row else row for row in whole]
    ended = generate(max_new_tokens=6, eos_token_id=[end], pad_token_id=7)
    assert ended == [(row + [7] * 6)[:6] for row in cut]
    assert generate(top_k=1) == generate(do_sample=False)
    with pytest.raises(ValueError, match="has no num_beams"):
        generate(num_beams=2)
    # Without a length, a row has one of training's, as in `pretrain sample`.
    eos = tokenizer.eos_token_id
    ours = [sample.ids for sample in pretrain.load(run).generate(200, prompt="the", steps=2)]
    shares = [np.mean([row[-2] == eos for row in rows]) for rows in (ours, generate())]
    assert shares[0] == pytest.approx(shares[1], abs=0.15)
    assert shares[1] > 0.3


@pytest.mark.parametrize("recipe", ["ar", "mdlm"])
def test_a_prompt_gets_its_newline(trained, opened, prompted, recipe):
    run = trained(recipe, prompted)
    model, tokenizer = opened(run)
    seen = []
    model.network.register_forward_pre_hook(lambda _, given: seen.append(given[0].ids[0].tolist()))
    row = pretrain.load(run).row_for("1+2", infill="").tolist()
    for prompt in ("1+2", "1+2\n"):
        seen.clear()
        inputs = tokenizer([prompt, "9"], return_tensors="pt", padding=True)
        # With more steps, the first call may leave the first row out.
        steps = {"steps": 1} if recipe == "mdlm" else {}
        output = model.generate(**inputs, max_new_tokens=2, eos_token_id=1, **steps)
        assert seen[0][: row.index(-1)] == row[: row.index(-1)]
        assert output[:, :-2].tolist() == inputs.input_ids.tolist()


def test_a_newline_that_joins_the_last_token_is_found():
    from data_pipeline.vocabulary.loading import load_vocabulary

    vocabulary = load_vocabulary(from_hub("HuggingFaceTB/SmolLM2-135M", "tokenizer.json"))
    newline = newline_tokens(vocabulary, "\n")
    for prompt in ("Why?", "a ", "a\r"):
        *first, last = vocabulary.encode(prompt).tolist()
        end = [newline["joined"][last]] if last in newline["joined"] else [last, *newline["ids"]]
        assert first + end == vocabulary.encode(prompt + "\n").tolist()
    assert newline["joined"]
