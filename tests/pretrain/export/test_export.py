import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import data_pipeline
import pretrain
from pretrain.cli.main import main
from pretrain.formats.checkpoint import committed
from tests.support import error_of

pytestmark = pytest.mark.slow

TEXT = "def f(x):\n    return the value"
LOADER = """
import json, sys
sys.modules.update(dict.fromkeys(["pretrain", "data_pipeline", "deepspeed"]))
import torch, transformers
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
    if "Causal" in auto:
        found["generated"] = model.generate(inputs["input_ids"][:, :4], max_new_tokens=1)
    save_file(found, folder + "/found")
"""


def test_exported_models_give_the_same_logits_without_this_package(trained, tmp_path, book):
    data_pipeline.train_tokenizer([book], tmp_path / "pieces", vocab_size=400, kind="sentencepiece")
    data_pipeline.prepare([book], tmp_path / "data", tmp_path / "pieces")
    tied = trained("loopmdm", model__block="swiglu", model__tie_embeddings=True)
    cases = {
        "looped": (trained("loopmdm"), "AutoModelForMaskedLM"),
        "causal": (trained("ar"), "AutoModelForCausalLM"),
        "pieces": (trained("udlm", tmp_path / "data"), "AutoModel"),
        "checkpoint": (committed(tied / "checkpoints")[0], "AutoModel"),
    }
    for name, (run, _) in cases.items():
        assert main(["export", str(run), "--out", str(tmp_path / f"hf-{name}")]) == 0
    folders = json.dumps({str(tmp_path / f"hf-{name}"): auto for name, (_, auto) in cases.items()})
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, "-c", LOADER, folders, TEXT], cwd=tmp_path, env=environment, check=True
    )

    for name, (run, _) in cases.items():
        model, found = (
            pretrain.load(tied if name == "checkpoint" else run),
            load_file(tmp_path / f"hf-{name}/found"),
        )
        special = [model.config.tokenizer.mask_id, model.config.tokenizer.eos_id]
        assert found["ids"].tolist() == [model.vocabulary.encode(TEXT).tolist() + special], name
        hidden = model.network(found["ids"], loops=model.config.loops, sigma=torch.ones(1))
        torch.testing.assert_close(found["logits"], model.network.output.logits(hidden))
        if name == "causal":
            assert found["generated"][0, 4] == found["logits"][0, 3].argmax()
        assert f"{model.config.flops:.4g}" in (tmp_path / f"hf-{name}/README.md").read_text()


def test_altered_weights_and_a_used_folder_are_refused(trained, tmp_path, capsys):
    run = shutil.copytree(trained("mdlm"), tmp_path / "run")
    assert "not an empty folder" in error_of(capsys, "export", run, "--out", run)
    weights = run / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"flip")
    assert "checksum" in error_of(capsys, "export", run, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
