import ast
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import data_pipeline
import pretrain
from pretrain.cli.main import main
from pretrain.export.folder import model_source
from pretrain.formats.run_folder import committed
from pretrain.network.inputs import Inputs
from tests.support import error_of, output_of, status_of

pytestmark = pytest.mark.slow

TEXT = "def f(x):\n    return the value"
SAMPLERS = {
    "masked": {
        "ancestral": {"sampler": "ancestral", "steps": 4, "top_p": 0.9},
        "top-k": {"sampler": "top-k", "top_k": 3, "temperature": 0.8},
        "spread": {"sampler": "spread", "steps": 3},
        "remask": {"sampler": "remask", "steps": 4, "sampler_settings": {"eta": 0.4}},
        "threshold": {"sampler": "threshold", "sampler_settings": {"threshold": 0.1, "window": 4}},
        "entropy-bound": {"sampler": "entropy-bound", "sampler_settings": {"gamma": 9}},
        "left-to-right": {"sampler": "left-to-right", "temperature": 1.0},
    },
    "uniform": {"ancestral": {"steps": 4}, "greedy": {"sampler": "greedy", "steps": 3}},
}
LOADER = """
import json, sys
sys.modules.update(dict.fromkeys(["pretrain", "data_pipeline", "deepspeed"]))
import pytest, torch, transformers
from safetensors.torch import save_file

for folder, auto in json.loads(sys.argv[1]).items():
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model, report = getattr(transformers, auto).from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values()), report
    text = sys.argv[2] + tokenizer.mask_token + tokenizer.eos_token
    inputs = tokenizer(text, return_tensors="pt")
    found = {"ids": inputs["input_ids"], "logits": model(**inputs, sigma=torch.ones(1)).logits}
    model.save_pretrained(folder + "-again")
    again = getattr(transformers, auto).from_pretrained(folder + "-again", trust_remote_code=True)
    assert again(**inputs, sigma=torch.ones(1)).logits.equal(found["logits"])
    card = open(folder + "/README.md").read().split("```python")[1].split("```")[0]
    exec(card.replace('"."', repr(folder)), {})
    ids = inputs["input_ids"]
    with pytest.raises(ValueError, match="labels holds the mask"):
        model(ids, sigma=torch.ones(1), labels=ids)
    labels = ids.masked_fill(ids == tokenizer.mask_token_id, -100)
    output = model(ids, sigma=torch.ones(1), labels=labels, output_hidden_states=True)
    found |= {"loss": output.loss, "last_state": output.hidden_states[-1].contiguous()}
    with pytest.raises(ValueError, match="no weights"):
        model(ids, output_attentions=True)
    texts = [tokenizer.bos_token + text for text in ("the value of a", "x")]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    if "Causal" in auto:
        greedy = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        together = torch.stack(model.generate(**batch, **greedy).logits, 1)
        for text, logits in zip(texts, together):
            one = tokenizer(text, return_tensors="pt")
            alone = model.generate(**one, use_cache=False, **greedy)
            torch.testing.assert_close(torch.cat(alone.logits), logits, atol=1e-4, rtol=1e-4)
        pipeline = transformers.pipeline("text-generation", folder, trust_remote_code=True)
        assert len(pipeline(["the", "a b"], max_new_tokens=3, batch_size=2)) == 2
    else:
        batch["input_ids"][0, 2] = tokenizer.mask_token_id
        filled = model.generate(**batch, steps=3, max_new_tokens=2)
        assert tokenizer.mask_token_id not in filled
        assert (filled[:, :-2] != batch["input_ids"]).nonzero().tolist() == [[0, 2]]
        for name, settings in json.loads(sys.argv[3])[model.config.noise].items():
            nothing = torch.zeros(1, 0, dtype=torch.long)
            found[name] = model.generate(nothing, num_return_sequences=5, seed=3, **settings)
    save_file(found, folder + "/found")
"""


def test_exported_models_give_the_same_logits_without_this_package(trained, tmp_path, book):
    data_pipeline.train_tokenizer([book], tmp_path / "pieces", vocab_size=400, kind="sentencepiece")
    data_pipeline.prepare([book], tmp_path / "data", tmp_path / "pieces")
    tied = trained("loopmdm", model__block="swiglu", model__tie_embeddings=True)
    cases = {
        "looped": (trained("loopmdm"), "AutoModelForMaskedLM"),
        "causal": (trained("ar", loop__max=2), "AutoModelForCausalLM"),
        "pieces": (trained("ucdlm", tmp_path / "data"), "AutoModel"),
        "checkpoint": (committed(tied / "checkpoints")[0], "AutoModel"),
    }
    for name, (run, _) in cases.items():
        assert main(["export", str(run), "--out", str(tmp_path / f"hf-{name}")]) == 0
    folders = json.dumps({str(tmp_path / f"hf-{name}"): auto for name, (_, auto) in cases.items()})
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, "-c", LOADER, folders, TEXT, json.dumps(SAMPLERS)],
        cwd=tmp_path,
        env=environment,
        check=True,
    )

    for name, (run, _) in cases.items():
        model, found = (
            pretrain.load(tied if name == "checkpoint" else run),
            load_file(tmp_path / f"hf-{name}/found"),
        )
        special = [model.config.tokenizer.mask_id, model.config.tokenizer.eos_id]
        opening = model.config.row_layout.opening if name == "causal" else []
        assert found["ids"].tolist() == [[*opening, *model.vocabulary.encode(TEXT), *special]], name
        hidden = model.network(Inputs(found["ids"], sigma=torch.ones(1)), loops=model.config.loops)
        torch.testing.assert_close(found["logits"], model.network.output.logits(hidden))
        torch.testing.assert_close(found["last_state"], hidden)
        ids, logits = found["ids"][0], found["logits"][0]
        scored = (logits[:-1], ids[1:]) if name == "causal" else (logits, ids)
        torch.testing.assert_close(found["loss"], F.cross_entropy(*scored, ignore_index=special[0]))
        for sampler, settings in SAMPLERS.get(model.config.noise, {}).items():
            ours = [sample.ids[1:-1] for sample in model.generate(5, seed=3, **settings)]
            assert ours == found[sampler].tolist(), (name, sampler)
        assert f"{model.config.flops:.4g}" in (tmp_path / f"hf-{name}/README.md").read_text()


def test_each_name_has_one_meaning_in_the_joined_source():
    undefined_names = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"]
    subprocess.run(undefined_names, input=model_source().encode(), check=True)
    meanings = {}
    for node in ast.parse(model_source()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = getattr(node, "module", None)
            bound = {each.asname or each.name: (origin, each.name) for each in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            bound = {node.name: node}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            bound = {ast.unparse(target): ast.unparse(node.value) for target in targets}
        else:
            continue
        assert [name for name in bound if meanings.get(name, bound[name]) != bound[name]] == []
        meanings |= bound


def test_altered_weights_and_a_used_folder_are_refused(trained, tmp_path, capsys):
    run = shutil.copytree(trained("mdlm"), tmp_path / "run")
    assert "not an empty folder" in error_of(capsys, "export", run, "--out", run)
    weights = run / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"flip")
    assert "checksum" in error_of(capsys, "export", run, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_exported_judge_is_its_run_and_a_name_stays_text_in_the_card(trained, tmp_path, capsys):
    judge = trained("ar", name="![a](x)<b>")
    assert status_of("export", judge, "--out", tmp_path / "hf") == 0
    assert r"!\[a\](x)\<b\>" in (tmp_path / "hf/README.md").read_text()
    run = shutil.copytree(trained("mdlm"), tmp_path / "run")
    flags = ["generation", "--count", 2, "--steps", 2, "--json", "--judge"]
    (by_run,), (by_export,) = (
        output_of(capsys, "eval", run, *flags, path)["results"] for path in (judge, tmp_path / "hf")
    )
    assert [by_run[key] for key in ("perplexity", "protocol")] == [
        by_export[key] for key in ("perplexity", "protocol")
    ]
